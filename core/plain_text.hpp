#pragma once

#include <string>
#include <string_view>

namespace tp_plan {

/// A name from a user's file, with a space for each character that could end a line, drive a
/// terminal or turn the text around.
std::string plain_line(std::string_view text);

/// The same for each line of a text.
std::string plain_lines(std::string_view text);

/// In characters, not in the bytes of UTF-8.
std::size_t text_width(std::string_view text);

/// One word for a POSIX shell, whatever it holds.
std::string shell_word(std::string_view text);

}  // namespace tp_plan
