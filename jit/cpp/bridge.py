"""The C++ between a kernel and a function that it calls.

The kernel puts the arguments in a struct and passes its address to a bridge, which makes the real call. So the C++
compiler sees to the calling convention and checks the declared types, and link-time optimisation removes both.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator

from bytewarp.cpp.layout import CType, Prototype, identifier

_SPELLINGS = {
    "signed char": ["signed char", "char"],
    "unsigned char": ["unsigned char", "char"],
    "long long": ["long long", "long"],
    "unsigned long long": ["unsigned long long", "unsigned long"],
}

PRELUDE = """
#line 1 "<bytewarp>"
struct __half; struct __nv_bfloat16; struct __nv_fp8_e4m3; struct __nv_fp8_e5m2;
namespace bytewarp_bridge {
template <class T, class U> constexpr bool same = false;
template <class T> constexpr bool same<T, T> = true;
template <class T, bool = __is_enum(T)> struct number { using type = T; };
template <class T> struct number<T, true> { using type = __underlying_type(T); };
template <class T> struct plain { using type = T; };
template <class T> struct plain<const T> : plain<T> {};
template <class T> struct plain<const T&> : plain<T> {};
template <class T> struct plain<T* __restrict__> : plain<T*> {};
template <class T> using Plain = typename plain<T>::type;
template <class T> using Number = typename number<Plain<T>>::type;
template <class T> struct inner { using type = void; enum { pointer = 0, length = 0 }; };
template <class T> struct inner<T*> { using type = T; enum { pointer = 1, length = 0 }; };
template <class T> struct inner<const T*> { using type = T; enum { pointer = 2, length = 0 }; };
template <class T, int N> struct inner<T[N]> { using type = T; enum { pointer = 0, length = N }; };
template <int N, class... T> struct item { using type = void; };
template <class First, class... T> struct item<0, First, T...> { using type = First; };
template <int N, class First, class... T> struct item<N, First, T...> : item<N - 1, T...> {};
template <class R, class... T> struct signature {
    enum { count = sizeof...(T) };
    using result = Plain<R>;
    template <int N> using parameter = Plain<typename item<N, T...>::type>;
};
template <class R, class... T> __device__ signature<R, T...> signature_of(R (*)(T...));
}
"""


def bridge(name: str, prototype: Prototype, frame: CType, library: str, declares: bool) -> tuple[str, str]:
    """Return a bridge's symbol and its C++. If the function is not in the same source, the bridge `declares` it."""
    count = len(prototype.parameters)
    lines = ["using namespace bytewarp_bridge;", f"using Signature = decltype(signature_of(&::{name}));"]
    lines.append(_require(f"Signature::count == {count}", f"{name} is declared in Python with {count} parameters"))
    places = []
    for index, member in enumerate(frame.members):
        theirs, what = f"Signature::parameter<{index}>", f"the parameter '{member.name}' of {name}"
        if index == count:
            theirs, what = "Signature::result", f"the result of {name}"
        lines += _comparisons(theirs, member.type, what)
        lines.append(_require(f"alignof({theirs}) <= {frame.alignment}", f"{what} is aligned too widely"))
        places.append(f"*({theirs}*)(bytewarp_frame + {member.offset})")
    call = f"::{name}({', '.join(places[:count])});"
    lines.append(f"{places[-1]} = {call}" if prototype.result else call)
    declaration = f'extern "C" __device__ {prototype.head(name)};\n'
    ahead = "".join([*dict.fromkeys(prototype.definitions()), declaration]) if declares else ""
    body = "".join(f"    {line}\n" for line in lines)
    symbol = f"bytewarp_{identifier(name)}_{hashlib.sha256((library + ahead + body).encode()).hexdigest()[:8]}"
    return symbol, f'{ahead}extern "C" __device__ void {symbol}(char* bytewarp_frame) {{\n{body}}}\n'


def _require(condition: str, message: str) -> str:
    return f'static_assert({condition}, "{message}");'


def _comparisons(theirs: str, ours: CType, what: str) -> Iterator[str]:
    """Yield assertions that the C++ type `theirs` is laid out as declared."""
    declared = f"{what} is declared in Python as {ours.declare('').strip()}"
    size, inner = f"sizeof({theirs}) == {ours.dtype.itemsize}", f"inner<Plain<{theirs}>>"
    if ours.kind == "number":
        named = " || ".join(f"same<Number<{theirs}>, {name}>" for name in _SPELLINGS.get(ours.name, [ours.name]))
        # Complex numbers have many types in C++, all with one layout.
        yield _require(f"({f'__is_class({theirs})' if ours.number.complex else named}) && {size}", declared)
    elif ours.kind == "struct":
        yield _require(f"__is_trivially_copyable({theirs}) && {size}", f"{declared}, of {ours.dtype.itemsize} bytes")
        for name, offset, type in ours.members:
            field = identifier(name)
            at = f"__INTADDR__(&((({theirs}*)0)->{field})) == {offset}"
            yield _require(at, f"{declared}, with {field} at byte {offset}")
            yield from _comparisons(f"decltype({theirs}::{field})", type, f"{ours.name}.{field}")
    else:
        shape = (
            f"{inner}::pointer >= {1 + bool(ours.name)}"
            if ours.kind == "pointer"
            else f"{inner}::length == {len(ours.members)}"
        )
        yield _require(shape, declared)
        yield from _comparisons(f"{inner}::type", ours.element, f"an element of {what}")
