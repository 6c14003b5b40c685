// Puts a call's steps on a stream.
#pragma once

#include <cuda.h>

#include <vector>

#include "steps.h"

namespace jaxkern {

// Every kernel is loaded and every tensor map encoded before the first step is enqueued. Throws Error.
void Execute(const std::vector<Step>& steps, int ordinal, CUstream stream);

}  // namespace jaxkern
