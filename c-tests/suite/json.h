/* A strict JSON reader, for what the library writes. Malformed text fails the test. */
#ifndef SUITE_JSON_H
#define SUITE_JSON_H

typedef enum json_type { JSON_LITERAL, JSON_NUMBER, JSON_STRING, JSON_ARRAY, JSON_OBJECT } json_type;

typedef struct json {
  json_type type;
  const char *key;  /* in an object */
  const char *text; /* of a string, unescaped, or of a literal */
  double number;
  const struct json *first_child, *next;
} json;

const json *parse_json(const char *text);
/* Fails unless the object has the key, with a value of that type. */
const json *member(const json *object, const char *key, json_type type);
const json *find_member(const json *object, const char *key);
#endif
