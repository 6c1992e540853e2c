#include "io/text_decoding.hpp"

#include <fmt/format.h>
#include <rapidjson/encodedstream.h>
#include <rapidjson/memorystream.h>
#include <rapidjson/ostreamwrapper.h>

#include <sstream>

#include "core/error.hpp"
#include "core/names.hpp"
#include "io/foreign_files.hpp"

namespace tp_plan {
namespace {

/// RapidJSON's stream detects the encoding and decodes it. UTF-8 is returned unchecked, so that a
/// stray byte in a log does no harm and one in JSON is reported with its line.
std::string to_utf8(const std::string& source, std::string bytes) {
  const std::size_t size = bytes.size();
  bytes.append(4, ' ');  // The stream reads one code unit ahead.
  rapidjson::MemoryStream raw(bytes.data(), bytes.size());
  rapidjson::AutoUTFInputStream<unsigned, rapidjson::MemoryStream> input(raw);
  if (input.GetType() == rapidjson::kUTF8)
    return std::move(bytes.erase(size).erase(0, raw.Tell() - 1));

  using ToUtf8 = rapidjson::Transcoder<rapidjson::AutoUTF<unsigned>, rapidjson::UTF8<>>;
  const std::size_t unit_bytes = input.GetType() >= rapidjson::kUTF32LE ? 4 : 2;
  std::ostringstream text;  // The first use of RapidJSON's own buffer adds to a null pointer.
  rapidjson::OStreamWrapper output(text);
  while (raw.Tell() < size + unit_bytes) {
    if (size % unit_bytes != 0 || !ToUtf8::Transcode(input, output)) {
      throw InputError(fmt::format("{}: is broken UTF-{}", source, 8 * unit_bytes),
                       "save it as UTF-8");
    }
  }
  return std::move(text).str();
}

}  // namespace

std::string decoded_text(const std::string& source, std::string bytes) {
  refuse_all_but_text(source, bytes);
  std::string text = to_utf8(source, std::move(bytes));
  refuse_all_but_text(source, text);  // A Git LFS pointer may follow a byte-order mark.
  // The first kind of line end comes from converting a file for Windows twice.
  for (const char* line_end : {"\r\r\n", "\r\n", "\r"})
    text = replace_all(std::move(text), line_end, "\n");
  return text;
}

}  // namespace tp_plan
