// The XLA custom calls, by the names under which the Python module holds them.
#ifndef KERNELS_CPU_HANDLERS_H_
#define KERNELS_CPU_HANDLERS_H_

#include <map>
#include <string>

#include "xla/ffi/api/c_api.h"

namespace maxtext {

using Handlers = std::map<std::string, XLA_FFI_Handler*>;

Handlers AttentionHandlers();
Handlers DecodeHandlers();
Handlers DeltaHandlers();
Handlers MatmulHandlers();
Handlers RowwiseHandlers();

}  // namespace maxtext

#endif  // KERNELS_CPU_HANDLERS_H_
