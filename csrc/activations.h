// The table of activations, and the twin of that in _passes/epilogue.py.
//
// An entry has a Value(y, p), and a Backward(y, dy, p) that multiplies dy by the derivative at y. p
// is its parameter, if it has one. Kinks and NaN go as in JAX.
#pragma once

#include "functions.h"
#include "simd.h"

namespace jaxbn {
namespace {

template <class T>
struct Entries {
  using V = Vec<T>;

  // Every derivative is constant beyond this, and its formula may overflow.
  static JAXBN_INLINE V Tamed(V y) { return AtMost(AtLeast(y, -1e4), 1e4); }

  struct Identity {
    static constexpr char kName[] = "identity";
    static JAXBN_INLINE V Value(V y, T) { return y; }
    static JAXBN_INLINE V Backward(V, V dy, T) { return dy; }
  };

  struct Relu {
    static constexpr char kName[] = "relu";
    static JAXBN_INLINE V Value(V y, T) { return AtLeast(y, 0); }
    static JAXBN_INLINE V Backward(V y, V dy, T) { return y > 0 ? dy : V{}; }
  };

  struct Relu6 {
    static constexpr char kName[] = "relu6";
    static JAXBN_INLINE V Value(V y, T) { return AtMost(AtLeast(y, 0), 6); }
    static JAXBN_INLINE V Backward(V y, V dy, T) { return y > 0 ? (y < 6 ? dy : V{}) : V{}; }
  };

  struct LeakyRelu {
    static constexpr char kName[] = "leaky_relu";
    static JAXBN_INLINE V Value(V y, T slope) { return Backward(y, y, slope); }
    static JAXBN_INLINE V Backward(V y, V dy, T slope) { return y >= 0 ? dy : slope * dy; }
  };

  struct HardSwish {
    static constexpr char kName[] = "hard_swish";
    static JAXBN_INLINE V Value(V y, T) { return y * (Relu6::Value(y + 3, 0) * T(1 / 6.)); }
    static JAXBN_INLINE V Backward(V y, V dy, T) {
      return dy * (Relu6::Value(y + 3, 0) + Relu6::Backward(y + 3, y, 0)) * T(1 / 6.);
    }
  };

  // The sigmoid of u and 1 less it, each to its own precision.
  struct Odds {
    V share, rest;

    JAXBN_INLINE explicit Odds(V u) {
      constexpr float kFlat = sizeof(T) == 4 ? 87 : 700;  // short of overflow
      const V against = Exp(AtMost(AtLeast(-u, -kFlat), kFlat));
      share = 1 / (1 + against);
      rest = against * share;
    }
  };

  static JAXBN_INLINE V TimesSigmoid(V factor, V u) { return factor / (1 + Exp(Bounded(-u))); }

  struct Sigmoid {
    static constexpr char kName[] = "sigmoid";
    static JAXBN_INLINE V Value(V y, T) { return TimesSigmoid(Splat<T>(1), y); }
    static JAXBN_INLINE V Backward(V y, V dy, T) {
      const Odds odds(y);
      return dy * (odds.share * odds.rest);
    }
  };

  struct Tanh {
    static constexpr char kName[] = "tanh";
    static JAXBN_INLINE V Value(V y, T) {
      const V less = ExpMinusOne(AtMost(AtLeast(2 * y, -40), 40));
      return less / (less + 2);
    }
    static JAXBN_INLINE V Backward(V y, V dy, T) { return Sigmoid::Backward(2 * y, 4 * dy, 0); }
  };

  struct Silu {
    static constexpr char kName[] = "silu";
    static JAXBN_INLINE V Value(V y, T) { return TimesSigmoid(y, y); }
    static JAXBN_INLINE V Backward(V y, V dy, T) {
      const Odds odds(y);
      return dy * odds.share * (1 + Tamed(y) * odds.rest);
    }
  };

  // (1 + tanh(u)) / 2 is the sigmoid of 2u.
  struct Gelu {
    static constexpr char kName[] = "gelu";
    static constexpr T kLinear = 4 * kDensityAtZero, kCubic = 0.044715 * 4 * kDensityAtZero;
    static JAXBN_INLINE V Inner(V y) { return y * (kLinear + kCubic * (y * y)); }
    static JAXBN_INLINE V Value(V y, T) { return TimesSigmoid(y, Inner(y)); }
    static JAXBN_INLINE V Backward(V y, V dy, T) {
      y = Tamed(y);
      const Odds odds(Inner(y));
      return dy * odds.share * (1 + y * (kLinear + 3 * kCubic * (y * y)) * odds.rest);
    }
  };

  struct ExactGelu {
    static constexpr char kName[] = "exact_gelu";
    static JAXBN_INLINE V Value(V y, T) { return y * NormalAt(y).below; }
    static JAXBN_INLINE V Backward(V y, V dy, T) {
      const Normal<V> normal = NormalAt(y);
      return dy * (normal.below + Tamed(y) * normal.density);
    }
  };

  // An entry on many vectors. The passes call these once a run, so each exists only once.
  template <class A>
  static void Values(V* y, int count, T p) {
#pragma GCC unroll 4
    for (int i = 0; i < count; ++i) y[i] = A::Value(y[i], p);
  }

  template <class A>
  static void Backwards(const V* y, V* dy, int count, T p) {
#pragma GCC unroll 4
    for (int i = 0; i < count; ++i) dy[i] = A::Backward(y[i], dy[i], p);
  }

  template <class... All>
  struct Choice {
    static constexpr const char* kNames[] = {All::kName..., nullptr};
    static constexpr void (*kValues[])(V*, int, T) = {Values<All>...};
    static constexpr void (*kBackwards[])(const V*, V*, int, T) = {Backwards<All>...};
  };

  using Table =
      Choice<Identity, Relu, Relu6, LeakyRelu, HardSwish, Sigmoid, Tanh, Silu, Gelu, ExactGelu>;
};

template <class T>
using Activations = typename Entries<T>::Table;

// The passes apply the entries up to this one without a call.
constexpr int kRelu = 1;

}  // namespace
}  // namespace jaxbn
