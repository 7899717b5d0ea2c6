#include "memory_units.h"

#include <algorithm>

namespace sdpa_rocm::emulator::model {

bool LdsUnit::has_room(int simd, Time now) {
  auto& queued = pairs_[simd / 2].queued;
  while (!queued.empty() && queued.front() <= now) queued.pop_front();
  return queued.size() < kLdsQueue;
}

Service LdsUnit::serve(const Step& step, int number, int simd, Time now) {
  Pair& pair = pairs_[simd / 2];
  Segment& segment = segments_[number];
  // Copies use the idle cycles first, and otherwise take turns with the instructions.
  const Time ready = std::max(now, pair.free);
  segment.copy_cycles -= std::clamp<Time>(ready - segment.free, 0, segment.copy_cycles);
  const int yielded = std::min<int>(segment.copy_cycles, (step.lds_cycles + 3) / 4);
  segment.copy_cycles -= yielded;
  const Time start = std::max(ready, segment.free + yielded);
  pair.free = segment.free = start + step.lds_cycles;
  pair.queued.push_back(pair.free);
  return {start, pair.free + kLdsLatency};
}

void LdsUnit::absorb(const Step& step, int number, Time now) {
  Segment& segment = segments_[number];
  segment.copy_cycles -= std::clamp<Time>(now - segment.free, 0, segment.copy_cycles);
  segment.free = std::max(segment.free, now);
  segment.copy_cycles += step.lds_cycles;
}

bool MemoryUnit::has_room(const Step& step, Time now) {
  for (; !in_flight_.empty() && in_flight_.front().first <= now; in_flight_.pop_front()) {
    bytes_in_flight_ -= in_flight_.front().second;
  }
  return bytes_in_flight_ + step.memory_bytes <= rates_.memory_bytes_in_flight;
}

Service MemoryUnit::serve(const Step& step, Time now) {
  const double start = std::max<double>(now, free_);
  free_ = start + 1.0 * step.memory_sectors * kSectorBytes / rates_.memory_bytes_per_cycle;
  const Time done = static_cast<Time>(free_) + kMemoryLatency;
  in_flight_.emplace_back(done, step.memory_bytes);
  bytes_in_flight_ += step.memory_bytes;
  return {now, done};
}

}  // namespace sdpa_rocm::emulator::model
