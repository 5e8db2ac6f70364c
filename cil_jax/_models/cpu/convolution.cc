// A convolutional network's float32 NHWC kernels for the CPU, called through XLA's FFI.
//
// Every convolution is a blocked matrix product over data packed to stay in cache. Output
// channels must be a multiple of kPanel.

#include "channels.h"
#include "patches.h"
#include "stem.h"
#include "winograd.h"

namespace {
using Kernel = void (*)(ffi::ThreadPool&, const Shape&, const float*, const float*, float*);
struct Kernels { Kernel forward, weight_gradient; };

Kernels FastestFor(const Shape& s) {
  if (s.inputs == kColours) return {StemForward, StemWeightGradient};
  if (s.size == 3 && s.stride == 1 && s.inputs % kPanel == 0) {
    if (s.height <= 2 && s.width <= 2)
      return {Winograd<TwoByTwo>::Forward, Winograd<TwoByTwo>::WeightGradient};
    // With few tiles, transforming the weights would cost more than it saves.
    if (s.height >= 3 && s.width >= 3 && Winograd<FourByFour>::Tiles(s) >= 24)
      return {Winograd<FourByFour>::Forward, Winograd<FourByFour>::WeightGradient};
  }
  return {PatchForward, PatchWeightGradient};
}

ffi::Error Forward(ffi::ThreadPool pool, In x, In w, Out y, int64_t size, int64_t stride) {
  const Shape s(x.dimensions(), y->dimensions(), size, stride);
  FastestFor(s).forward(pool, s, x.typed_data(), w.typed_data(), y->typed_data());
  return ffi::Error::Success();
}

ffi::Error InputGradient(ffi::ThreadPool pool, In g, In w, Out dx, int64_t size, int64_t stride) {
  const Shape s(dx->dimensions(), g.dimensions(), size, stride);
  PatchInputGradient(pool, s, g.typed_data(), w.typed_data(), dx->typed_data());
  return ffi::Error::Success();
}

ffi::Error WeightGradient(ffi::ThreadPool pool, In x, In g, Out dw, int64_t size, int64_t stride) {
  const Shape s(x.dimensions(), g.dimensions(), size, stride);
  FastestFor(s).weight_gradient(pool, s, x.typed_data(), g.typed_data(), dw->typed_data());
  return ffi::Error::Success();
}

auto TwoArrays() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<In>().Arg<In>(); }
auto Convolving() { return TwoArrays().Ret<In>().Attr<int64_t>("size").Attr<int64_t>("stride"); }
}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(cil_conv, Forward, Convolving());
XLA_FFI_DEFINE_HANDLER_SYMBOL(cil_conv_input_gradient, InputGradient, Convolving());
XLA_FFI_DEFINE_HANDLER_SYMBOL(cil_conv_weight_gradient, WeightGradient, Convolving());
XLA_FFI_DEFINE_HANDLER_SYMBOL(cil_sums, Sums, TwoArrays().Arg<In>().Ret<In>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(cil_pool, Pool, TwoArrays().Ret<In>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(cil_pool_gradient, PoolGradient,
                              TwoArrays().Arg<In>().Arg<In>().Ret<In>());
