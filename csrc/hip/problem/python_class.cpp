#include "python_class.h"

#include <Python.h>

#include <cstring>

namespace sdpa_rocm {

bool has_python_class(const at::TensorBase& tensor, const char* name) {
  // The tensor keeps its Python object alive, and that its class.
  PyObject* object = tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
  for (PyTypeObject* type = object ? Py_TYPE(object) : nullptr; type; type = type->tp_base) {
    if (std::strcmp(type->tp_name, name) == 0) return true;
  }
  return false;
}

}  // namespace sdpa_rocm
