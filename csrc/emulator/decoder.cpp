#include "decoder.h"

#include <algorithm>
#include <charconv>

#include "instructions/table.h"

namespace sdpa_rocm::emulator {
namespace {

using Tokens = std::vector<std::string_view>;

// Splits at spaces and commas outside brackets.
Tokens split(std::string_view text) {
  Tokens tokens;
  int depth = 0;
  for (size_t begin = 0, i = 0; i <= text.size(); ++i) {
    const char letter = i < text.size() ? text[i] : ' ';
    depth += (letter == '[' || letter == '(') - (letter == ']' || letter == ')');
    if (depth > 0 || (letter != ' ' && letter != ',' && letter != '\t')) continue;
    if (i > begin) tokens.push_back(text.substr(begin, i - begin));
    begin = i + 1;
  }
  return tokens;
}

// The register numbers in comments are guesses: the banks are known only at run time.
std::string without_comments(std::string_view text) {
  std::string rest(text.substr(0, text.find_last_not_of(' ') + 1));
  for (size_t at; (at = rest.find(" /*")) != rest.npos;) {
    rest.erase(at, rest.find("*/", at) + 2 - at);
  }
  return rest.substr(rest.find_first_not_of('\t'));
}

// One entry of the table serves every encoding of an operation.
std::string operation_of(std::string_view mnemonic) {
  for (const std::string_view encoding : {"_dpp", "_sdwa", "_e32", "_e64"}) {
    if (mnemonic.ends_with(encoding)) mnemonic.remove_suffix(encoding.size());
  }
  constexpr std::string_view kDual = "v_dual_";
  if (mnemonic.starts_with(kDual)) return "v_" + std::string(mnemonic.substr(kDual.size()));
  return std::string(mnemonic);
}

void decode_operation(std::string_view text, int first_accumulator, Instruction& instruction) {
  const Tokens tokens = split(text);
  const auto forms = forms_of(operation_of(tokens[0]));
  if (forms.empty()) fail("the instruction ", tokens[0], " is not emulated");
  if (forms[0].roles == "*") {
    instruction.opcode = &forms[0];
    return;
  }

  auto token = tokens.begin() + 1;
  for (; token != tokens.end(); ++token) {
    const auto operand = parse_operand(*token, first_accumulator);
    if (!operand) break;
    instruction.operands.push_back(*operand);
  }
  const auto form = std::ranges::find_if(forms, [&](const Opcode& opcode) {
    return opcode.roles.size() == instruction.operands.size();
  });
  if (form == forms.end()) {
    if (token != tokens.end()) fail("the operand ", *token, " is not emulated");
    fail("this form of ", tokens[0], " is not emulated");
  }
  instruction.opcode = &*form;
  for (size_t i = 0; i < form->roles.size(); ++i) {
    const char role = form->roles[i];
    instruction.operands[i].is_written = role == 'd' || role == 'x';
    instruction.operands[i].bank_field = role == 'd' ? 3 : role == 'x' ? 0 : role - '0';
  }
  for (; token != tokens.end(); ++token) apply_modifier(*token, instruction);
}

}  // namespace

Instruction decode(std::string_view line, int first_accumulator) {
  Instruction instruction;
  const size_t comment = line.find("// ");
  instruction.text = without_comments(line.substr(0, comment));
  for (const std::string_view token : split(line.substr(comment + 2))) {
    uint64_t value = 0;
    const char* end = std::from_chars(token.begin(), token.end(), value, 16).ptr;
    if (token.ends_with(':')) {
      instruction.address = value;
    } else if (end == token.end()) {
      instruction.words.push_back(value);
    } else {
      break;
    }
  }

  const std::string_view text = instruction.text;
  const size_t separator = text.find("::");
  try {
    // LLVM appends a remark to an instruction that it finds illegal.
    if (const size_t remark = line.find(';', comment); remark != line.npos) {
      fail("the disassembler objects:", line.substr(remark + 1));
    }
    decode_operation(text.substr(0, separator), first_accumulator, instruction);
    if (separator != text.npos) {
      instruction.partner = std::make_unique<Instruction>();
      decode_operation(text.substr(separator + 2), first_accumulator, *instruction.partner);
    }
  } catch (const Fault& refusal) {
    instruction.opcode = nullptr;
    instruction.refusal = refusal.what();
  }
  return instruction;
}

}  // namespace sdpa_rocm::emulator
