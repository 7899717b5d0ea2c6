// Which kernels serve a pass, and why no others do. It loads and launches nothing, and reads no
// setting. Running, `explain`, `record`, bundles, the audit and the self-test all go by it.
#pragma once

#include "choice.h"
#include "problem/caches.h"

namespace sdpa_rocm {

std::string_view name_of(Backend backend);
std::string_view name_of(Tier tier);

// Parses the name of a backend that can be forced. `origin` is for the error message.
Backend parse_backend(std::string_view name, std::string_view origin);

// Throws with the reason if the forced backend, or else every backend, refuses. In backward the
// generated kernels stand in for a forced ASM backend.
Choice choose(const Problem& problem, const Pass& pass, const Inventory& inventory);

// AITER's files have no kernel for it, so there too the generated one stands in.
Choice choose_write(const CacheWrite& write, std::optional<Backend> forced);

// Each choice that some installation would get, the best first.
std::vector<Choice> every_choice(const Problem& problem, const Pass& pass);

// The other backends, and the tuned kernels if the portable ones run, each with its reason.
std::vector<std::pair<std::string, Refusal>> declined(const Problem& problem, const Pass& pass,
                                                      const Inventory& inventory, Tier chosen);

// Whether forward keeps the output's residual, since a one-pass backward kernel may follow. The
// call is not yet validated and may be symbolic. The answer goes by it alone, since a checkpoint's
// second run must save what its first did.
bool wants_residual(const Call& call);

// Lets tests run the tuned or the portable kernels on calls of every size. A negative number leaves
// it to the kinds.
int64_t exchange_fewest_tuned_rows(int64_t rows);

}  // namespace sdpa_rocm
