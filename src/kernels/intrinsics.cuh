// The C++ counterparts of `intrinsics.rs`, and of the parts of Rust's standard library that kernels
// use. NVRTC compiles this for a GPU, and the tests also compile it for the host.

#ifdef __CUDACC__
#define INLINE __device__ __forceinline__
#else
#include <math.h>
#define INLINE inline
#endif

typedef unsigned char u8;
typedef unsigned short bf16;
typedef int i32;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef unsigned long long usize;
typedef float f32;
typedef double f64;

// Keeps a parameter out of template deduction, so that a literal converts to the receiver's type.
template <class T> struct Identity { typedef T Type; };
template <class T> using Same = typename Identity<T>::Type;

template <class To, class From> INLINE To cast_bits(From from) {
    union { From from; To to; } bits = {from};
    return bits.to;
}

// A float literal without a suffix. As in Rust, it takes the type of the other operand.
struct Literal {
    f64 value;
    INLINE operator f32() const { return (f32)value; }
    INLINE operator f64() const { return value; }
};
INLINE Literal operator-(Literal a) { return {-a.value}; }
#define DEFINE_OPERATOR(op, T) \
    INLINE auto operator op(T a, Literal b) { return a op (T)b.value; } \
    INLINE auto operator op(Literal a, T b) { return (T)a.value op b; }
#define DEFINE_COMPARISON(op) DEFINE_OPERATOR(op, f32) DEFINE_OPERATOR(op, f64)
#define DEFINE_ARITHMETIC(op) DEFINE_COMPARISON(op) \
    INLINE Literal operator op(Literal a, Literal b) { return {a.value op b.value}; } \
    INLINE void operator op##=(f32& a, Literal b) { a = a op b; } \
    INLINE void operator op##=(f64& a, Literal b) { a = a op b; }
DEFINE_ARITHMETIC(+) DEFINE_ARITHMETIC(-) DEFINE_ARITHMETIC(*) DEFINE_ARITHMETIC(/)
DEFINE_COMPARISON(<) DEFINE_COMPARISON(<=) DEFINE_COMPARISON(>) DEFINE_COMPARISON(>=)
DEFINE_COMPARISON(==) DEFINE_COMPARISON(!=)

INLINE bool negate(bool flag) { return !flag; }
template <class T> bool negate(T) = delete;

template <class T, usize N> struct Array {
    T items[N];
    INLINE T& operator[](usize index) { return items[index]; }
    template <class U> INLINE operator Array<U, N>() {
        Array<U, N> converted;
        for (usize index = 0; index < N; index++) converted[index] = items[index];
        return converted;
    }
};
template <class T, class... Rest> INLINE auto make_array(T first, Rest... rest) {
    return Array<T, 1 + sizeof...(Rest)>{{first, (T)rest...}};
}
template <usize N, class T> INLINE Array<T, N> repeat(T value) {
    Array<T, N> array;
#pragma unroll
    for (usize index = 0; index < N; index++) array[index] = value;
    return array;
}
template <class T, usize N> INLINE usize method_len(Array<T, N>) { return N; }

#define DEFINE_UNARY(name, function) \
    INLINE f32 method_##name(f32 x) { return function##f(x); } \
    INLINE f64 method_##name(f64 x) { return function(x); }
DEFINE_UNARY(abs, fabs) DEFINE_UNARY(sqrt, sqrt) DEFINE_UNARY(exp, exp) DEFINE_UNARY(ln, log)
DEFINE_UNARY(sin, sin) DEFINE_UNARY(cos, cos) DEFINE_UNARY(round, round)
INLINE f32 method_mul_add(f32 x, f32 a, f32 b) { return fmaf(x, a, b); }
// As in Rust, `min` and `max` drop a NaN, and `clamp` keeps it.
template <class T> INLINE T method_min(T x, Same<T> y) { return x < y || y != y ? x : y; }
template <class T> INLINE T method_max(T x, Same<T> y) { return x > y || y != y ? x : y; }
template <class T> INLINE T method_clamp(T x, Same<T> low, Same<T> high) {
    return x < low ? low : x > high ? high : x;
}
template <class T> INLINE T method_recip(T x) { return (T)1 / x; }
INLINE bool method_is_finite(f64 x) { return x - x == 0; }
INLINE u32 method_to_bits(f32 x) { return cast_bits<u32>(x); }
INLINE f32 fn_f32_from_bits(u32 bits) { return cast_bits<f32>(bits); }
#define f32_MAX 3.40282347e38f
#define f32_MIN (-f32_MAX)
#define f32_NEG_INFINITY fn_f32_from_bits(0xff800000)

template <class T> INLINE T method_wrapping_add(T x, Same<T> y) { return x + y; }
template <class T> INLINE T method_wrapping_mul(T x, Same<T> y) { return x * y; }
INLINE u64 method_saturating_add(u64 x, u64 y) { return x + y < x ? ~0ull : x + y; }
INLINE u64 method_rotate_left(u64 x, u32 bits) { return x << bits | x >> (64 - bits); }
INLINE usize method_div_ceil(usize x, usize y) { return (x + y - 1) / y; }

// `Stored` is `T`, or `bf16` for floats. If `IS_ALIGNED`, every chunk is whole, contiguous and
// aligned to 16 bytes.
template <class T, class Stored, usize COLS, usize ROW_STRIDE, usize COL_STRIDE, bool IS_ALIGNED>
struct Table {
    typedef T Element;
    static constexpr usize cols = COLS;
    static constexpr bool is_aligned = IS_ALIGNED, is_bf16 = sizeof(Stored) != sizeof(T);
    static constexpr usize chunk_size = 8 * sizeof(Stored);
    Stored* address;
    usize rows;

    INLINE Stored* locate(usize row, usize col) { return address + row * ROW_STRIDE + col * COL_STRIDE; }
    static INLINE T decode(Stored stored) {
        if constexpr (is_bf16) return fn_f32_from_bits((u32)stored << 16); else return stored;
    }
    static INLINE Stored encode(T value) {
        if constexpr (is_bf16) {
#if __CUDA_ARCH__ >= 800
            bf16 rounded;
            asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded) : "f"(value));
            return rounded;
#else
            u32 bits = method_to_bits(value);
            return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
        } else {
            return value;
        }
    }
};

template <class T> INLINE usize method_rows(T table) { return table.rows; }
template <class T> INLINE usize method_cols(T) { return T::cols; }
template <class T> INLINE bool method_is_bf16(T) { return T::is_bf16; }
template <class T> INLINE typename T::Element method_get(T table, usize row, usize col) {
    return T::decode(*table.locate(row, col));
}
template <class T> INLINE void method_set(T table, usize row, usize col, typename T::Element value) {
    *table.locate(row, col) = T::encode(value);
}

template <class T>
INLINE void method_set_lane_sum(T table, usize lane, usize lane_count, usize row, usize col, typename T::Element value) {
#ifdef __CUDACC__
    u32 mask = (u32)((1ull << lane_count) - 1) << (threadIdx.x % 32 - lane);
#pragma unroll
    for (int distance = lane_count / 2; distance > 0; distance /= 2) {
        value += __shfl_xor_sync(mask, value, distance);
    }
    if (lane == 0) method_set(table, row, col, value);
#else
    method_set(table, row, col, lane == 0 ? value : method_get(table, row, col) + value);
#endif
}

// The words of a chunk, which move in 16-byte instructions.
template <class T> struct ChunkWords {
    struct alignas(16) Vector { u32 words[4]; };
    Vector vectors[T::chunk_size / 16];
    INLINE u32& operator[](usize index) { return vectors[index / 4].words[index % 4]; }
};

template <class T> INLINE Array<f32, 8> method_load_chunk(T table, usize row, usize col) {
    Array<f32, 8> values;
    if constexpr (T::is_aligned) {
        auto words = *(ChunkWords<T>*)table.locate(row, col);
#pragma unroll
        for (usize lane = 0; lane < 8; lane++) {
            values[lane] = fn_f32_from_bits(
                !T::is_bf16 ? words[lane] : lane % 2 ? words[lane / 2] & 0xffff0000 : words[lane / 2] << 16);
        }
    } else {
#pragma unroll
        for (usize lane = 0; lane < 8; lane++) {
            values[lane] = col + lane < T::cols ? method_get(table, row, col + lane) : 0.0f;
        }
    }
    return values;
}

template <class T> INLINE u32 encode_pair(f32 low, f32 high) {
#if __CUDA_ARCH__ >= 800
    u32 word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
#else
    return T::encode(low) | (u32)T::encode(high) << 16;
#endif
}

template <class T> INLINE void method_store_chunk(T table, usize row, usize col, Array<f32, 8> values) {
    if constexpr (T::is_aligned) {
        ChunkWords<T> words;
#pragma unroll
        for (usize word = 0; word < sizeof(words) / 4; word++) {
            if constexpr (T::is_bf16) words[word] = encode_pair<T>(values[2 * word], values[2 * word + 1]);
            else words[word] = method_to_bits(values[word]);
        }
        *(ChunkWords<T>*)table.locate(row, col) = words;
    } else {
#pragma unroll
        for (usize lane = 0; lane < 8; lane++) {
            if (col + lane < T::cols) method_set(table, row, col + lane, values[lane]);
        }
    }
}

INLINE f32 fn_tanh(f32 x);
INLINE f32 fn_approximate_tanh(f32 x) {
#if __CUDA_ARCH__ >= 750
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return fn_tanh(x);
#endif
}
