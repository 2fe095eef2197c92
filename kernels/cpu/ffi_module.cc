// The Python module that hands the custom calls to JAX.
#include "kernels/cpu/handlers.h"
#include "kernels/cpu/pass.h"
#include "pybind11/pybind11.h"
#include "pybind11/stl.h"

PYBIND11_MODULE(_native, module) {
  const maxtext::Handlers groups[] = {
      maxtext::AttentionHandlers(), maxtext::DecodeHandlers(),  maxtext::DeltaHandlers(),
      maxtext::MatmulHandlers(),    maxtext::RowwiseHandlers(),
  };
  for (const maxtext::Handlers& group : groups) {
    for (const auto& [name, handler] : group) {
      module.attr(name.c_str()) = pybind11::capsule(reinterpret_cast<void*>(handler));
    }
  }
  module.attr("MAX_HEAD_SIZE") = maxtext::kMaxHeadSize;
  module.def("rows_of_task", &maxtext::RowsOfTask);
  module.def("instruction_sets", &maxtext::InstructionSets);
}
