// torch_sdpa_rocm.testing._emulator. The same file is opened as a HIP runtime.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "host.h"
#include "inspection.h"
#include "model/whole_chip.h"

namespace py = pybind11;

namespace sdpa_rocm::emulator {
namespace {

py::dict inspect_kernel(const std::string& image, const std::string& symbol, uint32_t threads,
                        uint32_t dynamic_lds_bytes) {
  const code_object::CodeObject file(image);
  const Program program(file, symbol, disassemble(image, file.architecture()));
  const Inspection found = inspect(program);
  const code_object::Kernel& kernel = program.kernel;
  const int waves =
      program.resident_workgroups(threads, dynamic_lds_bytes) * program.waves_in(threads);
  using namespace py::literals;
  return py::dict(
      "vector_registers"_a = kernel.vector_registers,
      "accumulator_registers"_a = kernel.accumulator_registers,
      "scalar_registers"_a = kernel.scalar_registers, "vector_spills"_a = kernel.vector_spills,
      "scalar_spills"_a = kernel.scalar_spills, "scratch_bytes"_a = kernel.descriptor.scratch_bytes,
      "lds_bytes"_a = kernel.descriptor.lds_bytes + dynamic_lds_bytes,
      "waves_per_simd"_a = static_cast<double>(waves) / kSimds,
      "instructions"_a = found.instructions, "unknown"_a = found.unknown,
      "hazards"_a = found.hazards);
}

}  // namespace

std::string disassemble(std::string_view image, const std::string& architecture) {
  const py::gil_scoped_acquire gil;
  try {
    const auto disassembler = py::module_::import("torch_sdpa_rocm.testing._disassembler");
    return disassembler.attr("disassemble")(py::bytes(image), architecture).cast<std::string>();
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    fail(py::str(error.value()).cast<std::string>());
  }
}

void check_interrupt() {
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

PYBIND11_MODULE(_emulator, module) {
  py::list architectures;
  for (const Chip& chip : kChips) architectures.append(chip.name);
  module.attr("DEVICES") = architectures;
  module.attr("XCDS") = kXcds;
  module.def("device_for_share", [](int chip, int parts) {
    return chip + kChips.size() * ((kChips.at(chip).compute_units + parts - 1) / parts);
  });

  using model::Timing;
  py::class_<Timing>(module, "Timing", py::module_local())
      .def_property_readonly(
          "megahertz", [](const Timing& timing) { return model::rates_of(*timing.chip).megahertz; })
      .def_property_readonly("compute_units",
                             [](const Timing& timing) { return timing.chip->compute_units; })
      .def_readonly("resident_workgroups", &Timing::resident_workgroups)
      .def_readonly("cycles", &Timing::cycles)
      .def_readonly("matrix_cycles", &Timing::matrix_cycles)
      .def_readonly("lds_cycles", &Timing::lds_cycles)
      .def_readonly("lds_conflict_cycles", &Timing::lds_conflict_cycles)
      .def_readonly("workgroup_cycles", &Timing::workgroup_cycles)
      .def_readonly("activities", &Timing::activities)
      .def_readonly("stall_places", &Timing::stall_places)
      .def("seconds_on_chip", [](const Timing& timing, const std::vector<size_t>& order) {
        return model::seconds_on_chip(timing, order);
      });
  py::class_<LaunchRecord>(module, "LaunchRecord", py::module_local())
      .def_readonly("kernel", &LaunchRecord::kernel)
      .def_readonly("grid", &LaunchRecord::grid)
      .def_readonly("timing", &LaunchRecord::timing)
      .def_readonly("instructions", &LaunchRecord::instructions)
      .def_readonly("matrix_instructions", &LaunchRecord::matrix_instructions);
  py::enum_<WaveOrder>(module, "WaveOrder", py::module_local())
      .value("lockstep", WaveOrder::Lockstep)
      .value("paced", WaveOrder::Paced)
      .value("to_barrier", WaveOrder::ToBarrier);
  py::class_<Stream, std::unique_ptr<Stream, py::nodelete>>(module, "Stream", py::module_local())
      .def(py::init([](WaveOrder order) { return new Stream{order}; }))
      .def_readwrite("is_timed", &Stream::is_timed)
      .def_property_readonly("handle",
                             [](Stream& stream) { return reinterpret_cast<uintptr_t>(&stream); })
      .def_property_readonly("launches", [](Stream& stream) {
        const std::lock_guard lock(stream.mutex);
        return stream.launches;
      });
  module.def("inspect_kernel", &inspect_kernel);
}

}  // namespace sdpa_rocm::emulator
