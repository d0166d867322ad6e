// A C++ kernel that calls the Python function `step`. exported.py says how to build it.
#include <cstdio>

#include "step.h"

__global__ void simulate(Particle* particles) {
    const double walls[2] = {0.0, 10.0};
    Particle particle = {1.0, 1.0f + threadIdx.x, 0};
    for (int turn = 0; turn < 40; ++turn) particle = step(particle, walls, 0.5f);
    particles[threadIdx.x] = particle;
}

int main() {
    Particle *device, host[4];
    cudaMalloc(&device, sizeof host);
    simulate<<<1, 4>>>(device);
    if (cudaError_t error = cudaMemcpy(host, device, sizeof host, cudaMemcpyDeviceToHost)) {
        std::fprintf(stderr, "%s\n", cudaGetErrorString(error));
        return 1;
    }
    for (const Particle& particle : host) std::printf("%g %g %d\n", particle.position, particle.speed, particle.bounces);
}
