// A convolutional network's float32 NHWC kernels for the CPU, called through XLA's FFI.
//
// Every convolution is a blocked matrix product over data packed to stay in cache. Output
// channels must be a multiple of kPanel.

#include "channels.h"
#include "large_stem.h"
#include "patches.h"
#include "stem.h"
#include "winograd.h"

namespace {
using Kernel = void (*)(ffi::ThreadPool&, const Shape&, const float*, const float*, float*);

// At stride 1, the inputs' gradient is a forward convolution with the weights turned round.
struct Kernels { Kernel forward, weight_gradient, input_gradient = PatchInputGradient; };

template <class Scheme>
Kernels ByWinograd() {
  Kernels kernels{Winograd<Scheme>::Forward, Winograd<Scheme>::WeightGradient};
  if constexpr (Scheme::kStride > 1) kernels.input_gradient = Winograd<Scheme>::InputGradient;
  return kernels;
}

Kernels FastestFor(const Shape& s) {
  if (s.inputs == kColours && s.size == 7 && s.stride == 2)
    return {LargeStem::Forward, LargeStem::WeightGradient};
  if (s.inputs == kColours) return {StemForward, StemWeightGradient};
  if (s.size == 3 && s.inputs % kPanel == 0 && s.outputs % kPanel == 0) {
    const bool tiny = s.out_height <= 2 && s.out_width <= 2;
    // With few tiles, transforming the weights would cost more than it saves.
    const long tiles = s.out_height >= 3 && s.out_width >= 3 ? Winograd<FourByFour>::Tiles(s) : 0;
    if (s.stride == 1 && tiny) return ByWinograd<TwoByTwo>();
    if (s.stride == 1 && tiles >= 24) return ByWinograd<FourByFour>();
    if (s.stride == 2 && tiny && s.batch >= 64) return ByWinograd<StridedTwoByTwo>();
    // This scheme saves less, so its tiles must also be nearly full.
    if (s.stride == 2 && tiles >= 64 && 12 * tiles <= s.batch * s.area())
      return ByWinograd<StridedFourByFour>();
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
  FastestFor(s).input_gradient(pool, s, g.typed_data(), w.typed_data(), dx->typed_data());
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
