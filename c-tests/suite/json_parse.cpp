// Turns nlohmann's values into the tree that json.h describes.
extern "C" {
#include "json.h"
#include "owned.h"
}

#include <nlohmann/json.hpp>

namespace {
const char *copy_of(const std::string &text) {
  return static_cast<const char *>(new_copy(text.c_str(), text.size() + 1));
}

json *convert(const nlohmann::json &value) {
  json node{};
  if (value.is_structured()) {
    node.type = value.is_object() ? JSON_OBJECT : JSON_ARRAY;
    const json **link = &node.first_child;
    for (const auto &item : value.items()) {
      json *child = convert(item.value());
      child->key = copy_of(item.key());
      *link = child;
      link = &child->next;
    }
  } else if (value.is_number()) {
    node.type = JSON_NUMBER;
    node.number = value.get<double>();
  } else {
    node.type = value.is_string() ? JSON_STRING : JSON_LITERAL;
    node.text = copy_of(value.is_string() ? value.get<std::string>() : value.dump());
  }
  return static_cast<json *>(new_copy(&node, sizeof node));
}
} // namespace

const json *try_parse_json(const char *text, const char **error) {
  try {
    return convert(nlohmann::json::parse(text));
  } catch (const nlohmann::json::exception &failure) {
    *error = copy_of(failure.what());
    return nullptr;
  }
}
