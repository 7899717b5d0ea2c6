#include "inspection.h"

#include <deque>
#include <set>
#include <utility>

#include "instructions/table.h"

namespace sdpa_rocm::emulator {
namespace {

// Which registers an instruction names depends on the banks that the path to it has set.
struct Point {
  size_t index;
  uint8_t banks;

  auto operator<=>(const Point&) const = default;
};

struct Range {
  int first;
  int count;

  Range(const Operand& operand, uint8_t banks)
      : first(operand.vector_index(banks)),
        count(operand.kind == Operand::Kind::Vector ? operand.count : 0) {}

  bool overlaps(const Range& other) const {
    return std::max(first, other.first) < std::min(first + count, other.first + other.count);
  }
};

struct Wmma {
  Range result;
  Range a;
  Range b;
  Spacing spacing;
};

std::vector<Point> successors(const Program& program, Point point) {
  const Instruction& instruction = program.instructions[point.index];
  if (!instruction.opcode) return {};
  const uint8_t banks = banks_set_by(instruction).value_or(point.banks);
  const Flow flow = instruction.opcode->flow;
  std::vector<Point> points;
  if (instruction.target) points.push_back({*instruction.target, banks});
  if ((flow == Flow::Next || flow == Flow::Branch) &&
      point.index + 1 < program.instructions.size()) {
    points.push_back({point.index + 1, banks});
  }
  return points;
}

std::set<Point> reachable(const Program& program) {
  std::set<Point> seen{{program.entry, 0}};
  for (std::vector<Point> open(seen.begin(), seen.end()); !open.empty();) {
    const Point point = open.back();
    open.pop_back();
    for (const Point next : successors(program, point)) {
      if (seen.insert(next).second) open.push_back(next);
    }
  }
  return seen;
}

// The rule is that of LLVM's GCNHazardRecognizer. Returns null if the two may run together.
const char* conflict(const Wmma& wmma, const Instruction& later, uint8_t banks) {
  if (later.opcode->wmma) {
    const bool multiplies = Range(later[1], banks).overlaps(wmma.result) ||
                            Range(later[2], banks).overlaps(wmma.result);
    return multiplies ? "multiplies the result" : nullptr;
  }
  for (const Operand& operand : later.operands) {
    const Range range(operand, banks);
    if (range.overlaps(wmma.result)) {
      return operand.is_written ? "writes the result" : "reads the result";
    }
    if (operand.is_written && range.overlaps(wmma.a)) return "writes the A operand";
    if (operand.is_written && range.overlaps(wmma.b)) return "writes the B operand";
  }
  return later.partner ? conflict(wmma, *later.partner, banks) : nullptr;
}

void find_hazards(const Program& program, Point start, std::vector<std::string>& hazards) {
  const Instruction& first = program.instructions[start.index];
  const Wmma wmma{{first[0], start.banks},
                  {first[1], start.banks},
                  {first[2], start.banks},
                  *first.opcode->wmma};
  // Only vector instructions count as distance, and nearer points are visited first.
  std::deque<std::pair<Point, int>> open;
  for (const Point next : successors(program, start)) open.emplace_back(next, 0);
  for (std::set<Point> seen; !open.empty();) {
    const auto [point, distance] = open.front();
    open.pop_front();
    const Instruction& later = program.instructions[point.index];
    if (distance >= wmma.spacing.before_wmma || !later.opcode || !seen.insert(point).second)
      continue;

    const bool is_vector = later.text.starts_with("v_");
    const int needed = later.opcode->wmma ? wmma.spacing.before_wmma : wmma.spacing.before_vector;
    if (is_vector && distance < needed) {
      if (const char* what = conflict(wmma, later, point.banks)) {
        hazards.push_back(join(later.place(), " ", what, " of ", first.place(), " after ", distance,
                               " of the ", needed, " vector instructions that must come between"));
      }
    }
    for (const Point next : successors(program, point)) {
      open.insert(is_vector ? open.end() : open.begin(), {next, distance + is_vector});
    }
  }
}

}  // namespace

Inspection inspect(const Program& program) {
  Inspection found;
  const Instruction* previous = nullptr;
  for (const Point point : reachable(program)) {
    const Instruction& instruction = program.instructions[point.index];
    if (instruction.opcode && instruction.opcode->wmma) find_hazards(program, point, found.hazards);
    if (std::exchange(previous, &instruction) == &instruction) continue;

    found.instructions.push_back(instruction.text);
    if (!instruction.opcode) {
      found.unknown.push_back(join(instruction.place(), ": ", instruction.refusal));
    } else if (instruction.opcode->flow == Flow::JumpToRegister && !instruction.target) {
      found.unknown.push_back(join(instruction.place(), ": its target is not known"));
    }
  }
  return found;
}

}  // namespace sdpa_rocm::emulator
