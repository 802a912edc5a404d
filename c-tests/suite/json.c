#include "json.h"

#include "suite.h"

#include <ctype.h>

static bool accept(const char **at, char token) {
  *at += strspn(*at, " \t\r\n");
  if (**at != token) return false;
  ++*at;
  return true;
}

static void expect(const char **at, char token) {
  if (!accept(at, token)) FAIL("JSON: expected '%c' at \"%.40s\"", token, *at);
}

/* Only what needs an escape should have one, so \u past ASCII is refused. */
static char parse_escape(const char **at) {
  static const char names[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
  char name = *(*at)++;
  if (name && strchr(names, name)) return meanings[strchr(names, name) - names];
  if (name != 'u' || strspn(*at, "0123456789abcdefABCDEF") < 4)
    FAIL("JSON: bad escape at \"%.40s\"", *at - 2);
  long code = strtol(new_text("%.4s", *at), NULL, 16);
  CHECK_LE(code, 0x7f);
  *at += 4;
  return code;
}

static const char *parse_string(const char **at) {
  char text[2048];
  size_t length = 0;
  expect(at, '"');
  for (char next; (next = *(*at)++) != '"';) {
    if ((unsigned char)next < ' ' || length == sizeof text)
      FAIL("JSON: bad string before \"%.40s\"", *at - 1);
    text[length++] = next == '\\' ? parse_escape(at) : next;
  }
  return new_text("%.*s", (int)length, text);
}

static json *parse_value(const char **at);

static json parse_children(const char **at, json_type type, char closer) {
  json parent = {.type = type};
  if (accept(at, closer)) return parent;
  const json **link = &parent.first_child;
  do {
    const char *key = type == JSON_OBJECT ? parse_string(at) : NULL;
    if (key) expect(at, ':');
    json *child = parse_value(at);
    child->key = key;
    *link = child;
    link = &child->next;
  } while (accept(at, ','));
  expect(at, closer);
  return parent;
}

static json parse_scalar(const char **at) {
  if (**at == '"') return (json){.type = JSON_STRING, .text = parse_string(at)};
  foreach (const char *, literal, "null", "true", "false")
    if (strncmp(*at, literal, strlen(literal)) == 0) {
      *at += strlen(literal);
      return (json){.type = JSON_LITERAL, .text = literal};
    }
  if (!isdigit((*at)[**at == '-'])) FAIL("JSON: expected a value at \"%.40s\"", *at);
  return (json){.type = JSON_NUMBER, .number = strtod(*at, (char **)at)};
}

static json *parse_value(const char **at) {
  json value = accept(at, '{')   ? parse_children(at, JSON_OBJECT, '}')
               : accept(at, '[') ? parse_children(at, JSON_ARRAY, ']')
                                 : parse_scalar(at);
  return new_copy(&value, sizeof value);
}

const json *parse_json(const char *text) {
  const json *value = parse_value(&text);
  expect(&text, '\0');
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
