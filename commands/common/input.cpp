#include "commands/common/input.hpp"

#include "commands/common/traced_model.hpp"
#include "cost/hardware/cluster_file.hpp"
#include "io/files.hpp"
#include "io/text_decoding.hpp"
#include "models/load_model.hpp"

namespace tp_plan {
Input Input::in_memory(std::string title, std::string contents) {
  Input input("<" + title + ">");
  input.title_ = std::move(title);
  input.contents_ = std::make_shared<const std::string>(std::move(contents));
  return input;
}

Input Input::from_standard_input() {
  Input input = in_memory("model", read_text("/dev/stdin"));
  input.name_ = "-";
  return input;
}

std::string Input::text() const {
  return contents_ ? decoded_text(name_, *contents_) : read_text(name_);
}

std::string Input::unpacked_text() const { return contents_ ? text() : read_unpacked_text(name_); }

JsonNode Input::json() const { return JsonNode::parse(text(), name_); }

Graph Input::model() const {
  try {
    return contents_ ? read_model(json(), title_) : load_model(name_);
  } catch (const UnknownArchitecture& refusal) {
    return traced_model(refusal);
  }
}

Cluster Input::cluster() const {
  return contents_ ? read_cluster_or_plan(json()) : load_cluster(name_);
}

}  // namespace tp_plan
