// The sizes of a float32 NHWC convolution or pool. Padding is size / 2.

#pragma once

#include "products.h"

namespace {
struct Shape {
  template <class Dims>
  Shape(Dims x, Dims y, long size, long stride)
      : batch(x[0]), height(x[1]), width(x[2]), inputs(x[3]), out_height(y[1]), out_width(y[2]),
        outputs(y[3]), size(size), stride(stride) {}
  long batch, height, width, inputs, out_height, out_width, outputs, size, stride;
  long patch() const { return size * size * inputs; }
  long area() const { return out_height * out_width; }
};
}  // namespace
