/* The JSON that the library writes, as a tree that lasts until the test ends. */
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

/* Malformed text fails the test. */
const json *parse_json(const char *text);
/* Gives null and the reason instead, since a failure must not jump out of C++. */
const json *try_parse_json(const char *text, const char **error);
/* Fails unless the object has the key, with a value of that type. */
const json *member(const json *object, const char *key, json_type type);
const json *find_member(const json *object, const char *key);
#endif
