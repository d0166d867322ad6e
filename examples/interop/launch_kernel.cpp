// Launches the Python kernel `saxpy` from a .ptx or .cubin file, with no Python. exported.py says how to build it.
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <vector>

#include "saxpy.h"

static void check(CUresult status) {
    const char* name = "an unknown error";
    if (status == CUDA_SUCCESS) return;
    cuGetErrorName(status, &name);
    std::fprintf(stderr, "%s\n", name);
    std::exit(1);
}

// Usage: launch_kernel [FILE [LENGTH OF X]]
int main(int count, char** words) {
    CUdevice device;
    CUcontext context;
    CUmodule module;
    CUfunction function;
    check(cuInit(0));
    check(cuDeviceGet(&device, 0));
    check(cuDevicePrimaryCtxRetain(&context, device));
    check(cuCtxSetCurrent(context));
    check(cuModuleLoad(&module, count > 1 ? words[1] : "saxpy.ptx"));
    check(cuModuleGetFunction(&function, module, SAXPY_ENTRY));

    const int n = 1000;
    std::vector<float> host(n);
    std::iota(host.begin(), host.end(), 0.0f);
    CUdeviceptr x, y;
    for (CUdeviceptr* array : {&x, &y}) {
        check(cuMemAlloc(array, n * sizeof(float)));
        check(cuMemcpyHtoD(*array, host.data(), n * sizeof(float)));
    }

    saxpy_parameters parameters = {};
    parameters.a = 2.0f;
    parameters.x = reinterpret_cast<const float*>(x);
    parameters.x_shape_0 = count > 2 ? std::atoi(words[2]) : n;
    parameters.y = reinterpret_cast<float*>(y);
    parameters.y_shape_0 = n;
    const unsigned grid[3] = {(n + 255) / 256, 1, 1}, block[3] = {256, 1, 1};
    check(saxpy_launch(function, grid, block, 0, nullptr, &parameters));

    check(cuMemcpyDtoH(host.data(), y, n * sizeof(float)));
    std::printf("%.0f\n", std::accumulate(host.begin(), host.end(), 0.0));
}
