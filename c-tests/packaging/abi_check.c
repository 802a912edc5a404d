/* Compiles only if coaster.h agrees with abi.def. It is valid as C99 and as C++17. */
#ifdef DLPACK_BEFORE
#include DLPACK_BEFORE
#endif

#include <coaster.h>
/* The second time must change nothing. */
#include <coaster.h>

#ifdef DLPACK_AFTER
#include DLPACK_AFTER
#endif

/* C99 has no static_assert, but an array of negative size is an error in both languages. */
#define HOLDS(name, condition) typedef char name[(condition) ? 1 : -1];

#define CONSTANT(name, value) HOLDS(value_of_##name, name == value)
#define TYPE(name, size) HOLDS(size_of_##name, sizeof(name) == size)
#define FIELD(type, name, offset, size)                                                                      \
  HOLDS(place_of_##type##_##name, offsetof(type, name) == offset && sizeof(((type *)0)->name) == size)
#define FUNCTION(name, result, parameters) result(*address_of_##name) parameters = name;
#include "abi.def"

int main(void) { return co_stream_free(CO_BLOCKING); }
