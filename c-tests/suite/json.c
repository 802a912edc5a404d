#include "json.h"

#include "suite.h"

const json *parse_json(const char *text) {
  const char *error;
  const json *value = try_parse_json(text, &error);
  if (!value) FAIL("%s", error);
  return value;
}

const json *find_member(const json *object, const char *key) {
  CHECK_EQ(object->type, JSON_OBJECT);
  const json *child = object->first_child;
  while (child && strcmp(child->key, key) != 0) child = child->next;
  return child;
}

const json *member(const json *object, const char *key, json_type type) {
  const json *child = find_member(object, key);
  if (!child || child->type != type) FAIL("JSON: \"%s\" is missing or of another type", key);
  return child;
}
