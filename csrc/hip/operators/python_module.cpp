// torch_sdpa_rocm._C: the dispatcher's private controls. Loading it registers the operators.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "asm_loader/file_check.h"
#include "backends/generated_schedule.h"
#include "backends/plan.h"
#include "choices.h"
#include "runtime/settings.h"

namespace py = pybind11;

namespace sdpa_rocm {
namespace {

// `kernel` is a generator.kernel.Kernel.
KernelImage to_image(const py::object& kernel) {
  const auto code = kernel.attr("code").cast<std::string>();
  return {
      .name = kernel.attr("name").cast<std::string>(),
      .symbol = kernel.attr("symbol").cast<std::string>(),
      .code = {code.begin(), code.end()},
      .parameters = kernel.attr("parameters").cast<decltype(KernelImage::parameters)>(),
      .shape = {kernel.attr("tile_rows").cast<int64_t>(), kernel.attr("threads").cast<uint32_t>(),
                kernel.attr("shared_bytes").cast<uint32_t>(),
                kernel.attr("scratch_bytes").cast<int64_t>()},
  };
}

void set_python_kernel_source(py::function source) {
  // The reference is never dropped, since the last copy may go without the GIL.
  set_kernel_source(
      [function = source.release()](const std::string& architecture, const KernelSpec& spec) {
        const py::gil_scoped_acquire gil;
        const py::object kernel = function(architecture, spec.json());
        return kernel.is_none() ? std::nullopt : std::optional(to_image(kernel));
      });
}

void set_python_asm_source(py::function source) {
  set_asm_source([function = source.release()](const AsmKernel& kernel) {
    const py::gil_scoped_acquire gil;
    const py::object file = function(py::cast(kernel));  // an asm.files.AsmFile
    const auto code = file.attr("code").cast<std::string>();
    const py::object quirks = file.attr("quirks");
    return AsmFile{kernel,
                   file.attr("refusal").cast<std::optional<std::string>>(),
                   {code.begin(), code.end()},
                   quirks.contains("plain_order"),
                   quirks.contains("whole_key_tiles"),
                   quirks.contains("near_keys")};
  });
}

void define_asm_catalog(py::module_& module) {
  py::class_<AsmKernel>(module, "AsmKernel", py::module_local())
      .def_readonly("architecture", &AsmKernel::architecture)
      .def_readonly("is_mi308", &AsmKernel::is_mi308)
      .def_readonly("head_dim", &AsmKernel::head_dim)
      .def_readonly("value_dim", &AsmKernel::value_dim)
      .def_readonly("is_causal", &AsmKernel::is_causal)
      .def_readonly("is_grouped", &AsmKernel::is_grouped)
      .def_readonly("is_backward", &AsmKernel::is_backward)
      .def_readonly("is_fp16", &AsmKernel::is_fp16)
      .def_readonly("is_top_left", &AsmKernel::is_top_left)
      .def_readonly("tile_rows", &AsmKernel::tile_rows)
      .def_readonly("file", &AsmKernel::file)
      .def("defect_of", &asm_file_defect)
      .def("has_older_arguments", &has_older_arguments);
  module.def("asm_catalog", [] { return std::vector(asm_catalog().begin(), asm_catalog().end()); });
}

// An audit hook, which sees each change to os.environ as (name, value) or (name,), in bytes.
int follow_environment(const char* event, PyObject* arguments, void*) {
  const bool is_set = std::string_view(event) == "os.putenv";
  if (!is_set && std::string_view(event) != "os.unsetenv") return 0;
  const auto text = [&](int index) { return PyBytes_AsString(PyTuple_GetItem(arguments, index)); };
  for (Setting* setting : kSettings) {
    if (setting->name == text(0)) setting->set(is_set ? text(1) : nullptr);
  }
  return 0;
}

void translate_error(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const c10::ValueError& error) {
    py::set_error(PyExc_ValueError, error.what_without_backtrace());
  } catch (const c10::Error& error) {
    py::set_error(PyExc_RuntimeError, error.what_without_backtrace());
  }
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  constexpr auto kBorrowed = py::return_value_policy::reference;
  py::register_local_exception_translator(translate_error);
  if (PySys_AddAuditHook(follow_environment, nullptr) != 0) throw py::error_already_set();

  py::class_<Gpu>(module, "Gpu", py::module_local())
      .def_readonly("architecture", &Gpu::architecture)
      .def_readonly("xcds", &Gpu::xcds)
      .def_readonly("is_mi308", &Gpu::is_mi308)
      .def_property_readonly("refusal", &architecture_refusal);
  module.def(
      "open_gpu", [](c10::DeviceIndex index) { return gpu_of({c10::kCUDA, index}); }, kBorrowed);
  module.def("open_stand_in", &open_stand_in, kBorrowed);
  module.def(
      "exchange_stand_in",
      [](const Gpu* gpu, uintptr_t stream) {
        const StandIn previous = exchange_stand_in({gpu, stream});
        log_choices();
        return std::pair{previous.gpu, previous.stream};
      },
      kBorrowed);

  module.def("exchange_forced_backend", [](std::optional<std::string_view> name) {
    const auto previous = exchange_forced_backend(
        name ? std::optional(parse_backend(*name, "the backend")) : std::nullopt);
    log_choices();
    return previous ? std::optional(backend_name(*previous)) : std::nullopt;
  });

  module.def("exchange_fewest_tuned_rows", &exchange_fewest_tuned_rows);
  module.def("set_kernel_source", &set_python_kernel_source);
  define_asm_catalog(module);
  module.def("set_asm_source", &set_python_asm_source);
  module.def("clear_plans", &clear_plans, py::call_guard<py::gil_scoped_release>());
}

}  // namespace sdpa_rocm
