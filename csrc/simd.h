// Vectors of the instruction set being compiled, and loads and stores of each element type.
// All of it has internal linkage, so the linker cannot mix code of different instruction sets.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define JAXBN_INLINE inline __attribute__((always_inline))

namespace jaxbn {
namespace {

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX2__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif

template <class T, int kSize = kBytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(kSize)));
};
template <class T>
using Vec = typename VectorOf<T>::type;
template <class T>
using Flags = Vec<std::conditional_t<sizeof(T) == 4, int32_t, int64_t>>;
template <class T>
constexpr int kLanes = kBytes / sizeof(T);

using Floats = Vec<float>;
using Doubles = Vec<double>;
using Words = Vec<uint32_t>;
using Shorts = VectorOf<uint16_t, kBytes / 2>::type;

enum class BF16 : uint16_t {};
enum class F16 : uint16_t {};

template <class T>
JAXBN_INLINE Vec<T> Splat(T value) {
  return value - Vec<T>{};
}

// A lane count that is known to fill the vector. A plain int is a tail.
struct Full {};

template <class V, class T>
JAXBN_INLINE V Read(const T* from, Full) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class V, class T>
JAXBN_INLINE void Write(T* to, V v, Full) {
  std::memcpy(to, &v, sizeof v);
}

// Lanes past the tail read as zero.
template <class V, class T>
JAXBN_INLINE V Read(const T* from, int lanes) {
#ifdef __AVX512F__
  const __m512i bytes = _mm512_maskz_loadu_epi8((1ull << lanes * sizeof(T)) - 1, from);
  return Read<V>(&bytes, Full{});
#elif defined(__AVX2__)
  // Whole words come by a masked load, and the last one to three bytes are put beside them.
  const uint32_t bytes = lanes * sizeof(T);
  const Words word = {0, 1, 2, 3, 4, 5, 6, 7};
  Words v = (Words)_mm256_maskload_epi32((const int*)from, (__m256i)(word < bytes / 4));
  if constexpr (sizeof(T) < 4) {
    uint32_t rest = 0;
    for (int i = 1; i <= int(bytes % 4 / sizeof(T)); ++i) {
      rest = rest << 8 * sizeof(T) | uint32_t(from[lanes - i]);
    }
    v |= (Words)(word == bytes / 4) & rest;
  }
  return Read<V>(&v, Full{});
#else
  V v{};
  for (int i = 0; i < lanes && i < int(sizeof v / sizeof(T)); ++i) {
    std::memcpy(reinterpret_cast<T*>(&v) + i, from + i, sizeof(T));
  }
  return v;
#endif
}

template <class V, class T>
JAXBN_INLINE void Write(T* to, V v, int lanes) {
#ifdef __AVX512F__
  const uint64_t bytes = (1ull << lanes * sizeof(T)) - 1;
  if constexpr (sizeof v == 64) {
    _mm512_mask_storeu_epi8(to, bytes, (__m512i)v);
  } else {
    _mm256_mask_storeu_epi8(to, bytes, (__m256i)v);
  }
#else
  // In pieces of fixed sizes, since masked stores are slow on AMD processors.
#pragma GCC unroll 4
  for (int piece = sizeof v / sizeof(T) / 2; piece > 0; piece /= 2) {
    const int at = lanes & (sizeof v / sizeof(T) - 2 * piece);
    if (lanes & piece) std::memcpy(to + at, reinterpret_cast<T*>(&v) + at, piece * sizeof(T));
  }
#endif
}

JAXBN_INLINE Words Extend(Shorts v) {
#ifdef __AVX512F__
  return (Words)_mm512_maskz_cvtepu16_epi32(-1, (__m256i)v);
#else
  return __builtin_convertvector(v, Words);
#endif
}

JAXBN_INLINE Shorts Truncate(Words v) {
#ifdef __AVX512F__
  return (Shorts)_mm512_maskz_cvtepi32_epi16(-1, (__m512i)v);
#else
  return __builtin_convertvector(v, Shorts);
#endif
}

// The return type is deduced, since Clang refuses even to consider a Vec<BF16>.
template <class T, class N>
JAXBN_INLINE auto Load(const T* from, N lanes) {
  return Read<Vec<T>>(from, lanes);
}

JAXBN_INLINE Floats Narrow(Floats v, float) { return v; }
JAXBN_INLINE Doubles Narrow(Doubles v, double) { return v; }

template <class N>
JAXBN_INLINE Floats Load(const BF16* from, N lanes) {
  const Shorts raw = Read<Shorts>(from, lanes);
#if defined(__AVX2__) && !defined(__AVX512F__)
  // The broadcast is part of the load, which leaves one shuffle.
  const Words places = Words{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
  return (Floats)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)raw), (__m256i)places);
#else
  return (Floats)(Extend(raw) << 16);
#endif
}

JAXBN_INLINE Shorts Narrow(Floats v, BF16) {
#ifdef __AVX512BF16__
  return (Shorts)_mm512_cvtneps_pbh(v);
#else
  const Words bits = (Words)v;
  const Words nearest_even = bits + 0x7fff + (bits >> 16 & 1);
  const Words rounded = v == v ? nearest_even : bits;
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i halves =
      _mm256_shuffle_epi8((__m256i)rounded, _mm256_set1_epi64x(0x0f0e0b0a07060302));
  return (Shorts)_mm256_castsi256_si128(_mm256_permute4x64_epi64(halves, 8));
#else
  return Truncate(rounded >> 16);
#endif
#endif
}

template <class N>
JAXBN_INLINE Floats Load(const F16* from, N lanes) {
  const Shorts raw = Read<Shorts>(from, lanes);
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(-1, (__m256i)raw);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)raw);
#else
  const Words bits = Extend(raw), size = bits & 0x7fff;
  const Words normal = (size << 13) + (112u << 23);
  const Floats subnormal = (Floats)(normal + (1u << 23)) - 0x1p-14f;
  const Words finite = size < 0x0400 ? (Words)subnormal : normal;
  return (Floats)((size >= 0x7c00 ? normal | 0x7f800000 : finite) | (bits & 0x8000) << 16);
#endif
}

JAXBN_INLINE Shorts Narrow(Floats v, F16) {
#if defined(__AVX512F__)
  return (Shorts)_mm512_maskz_cvtps_ph(-1, v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (Shorts)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#else
  const Words bits = (Words)v, size = bits & 0x7fffffff;
  const Words normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  // Adding 0.5 rounds to a multiple of 2^-24, the spacing of subnormal halves.
  const Words subnormal = (Words)((Floats)size + 0.5f) - (126u << 23);
  const Words finite = size < (113u << 23) ? subnormal : normal;
  const Words special = v == v ? Words{} + 0x7c00 : Words{} + 0x7e00;
  return Truncate((size >= (143u << 23) ? special : finite) | (bits >> 16 & 0x8000));
#endif
}

// A streaming store goes around the cache. It needs an aligned address, and EndStreaming after.
template <class T, class V, class N>
JAXBN_INLINE void Store(T* to, V v, N lanes, [[maybe_unused]] bool stream) {
  const auto raw = Narrow(v, T{});
#ifdef __AVX2__
  if (std::is_same_v<N, Full> && stream) {
    if constexpr (sizeof raw == 16) return _mm_stream_si128((__m128i*)to, (__m128i)raw);
    if constexpr (sizeof raw == 32) return _mm256_stream_si256((__m256i*)to, (__m256i)raw);
#ifdef __AVX512F__
    if constexpr (sizeof raw == 64) return _mm512_stream_si512((__m512i*)to, (__m512i)raw);
#endif
  }
#endif
  Write(to, raw, lanes);
}

JAXBN_INLINE void EndStreaming() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

// One mask byte a lane.
template <class T, class N>
JAXBN_INLINE Flags<T> LoadFlags(const uint8_t* from, N lanes) {
  const auto bytes = Read<typename VectorOf<uint8_t, kLanes<T>>::type>(from, lanes);
#ifdef __AVX512F__
  if constexpr (sizeof(T) == 4) return (Words)_mm512_maskz_cvtepu8_epi32(-1, (__m128i)bytes) != 0;
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4) {
    return (Words)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)bytes)) != 0;
  }
#endif
  return __builtin_convertvector(bytes, Flags<T>) != 0;
}

// A Vec<T> widens to this many vectors of doubles.
template <class T>
constexpr int kParts = sizeof(double) / sizeof(T);

JAXBN_INLINE Doubles Widen(Doubles v, int) { return v; }

JAXBN_INLINE Doubles Widen(Floats v, int part) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtps_pd(-1,
                               part ? _mm512_extractf32x8_ps(v, 1) : _mm512_extractf32x8_ps(v, 0));
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(part ? _mm256_extractf128_ps(v, 1) : _mm256_castps256_ps128(v));
#else
  return Doubles{v[2 * part], v[2 * part + 1]};
#endif
}

JAXBN_INLINE void AddTo(double* sums, int part, Doubles v) {
  double* at = sums + part * kLanes<double>;
  Write(at, Load(at, Full{}) + v, Full{});
}

}  // namespace
}  // namespace jaxbn
