#include <pybind11/pybind11.h>

PYBIND11_MODULE(_bind, module) {
#ifdef TOOLBOX_BACKEND_CPU
  module.attr("on_gpu") = false;
#else
  module.attr("on_gpu") = true;
#endif
}
