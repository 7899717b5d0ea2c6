// The selector's answer in words, for `explain` and `record`.
#pragma once

#include "problem/call.h"
#include "select/choice.h"

namespace sdpa_rocm {

// The operator, the tier, the kernels, those declined and their reasons, what kind of call it is,
// its B, Sq and Sk, and the chip. A generated kernel is given as its spec in JSON, and AITER's by
// its name.
using Report = std::tuple<std::string, std::string, Names, Names, Names, std::string,
                          std::vector<int64_t>, std::string>;

// Null turns recording off.
using Recorder = void (*)(const Report& report, bool is_backward);
void set_recorder(Recorder recorder);
bool is_recording();

// Under SDPA_ROCM_LOG, gives each reason why AITER's kernels leave a backward pass once.
void log_declined_asm(const Problem& problem, const Pass& pass, const Choice& choice);

// Tells the recorder of a pass that has run.
void record(const Call& call, const Problem& problem, const Pass& pass, const Choice& choice);

// Tells it of a call that is left to PyTorch.
void record_stock(const std::string& call, at::IntArrayRef sizes, const Refusal& reason);

}  // namespace sdpa_rocm
