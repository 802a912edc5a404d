// Drivers and peers are loaded at run time, so the program builds and runs without them.
#pragma once

#include "harness/row.hpp"

#include <dlfcn.h>

// A library stays loaded for the life of the process. Throws Skipped if it or a function is absent.
class Library {
public:
  explicit Library(const std::string &name) : handle_(dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (!handle_) throw Skipped(dlerror());
  }

  template <class Signature> Signature *find(const char *name) const {
    return reinterpret_cast<Signature *>(dlsym(handle_, name));
  }
  template <class Signature> Signature *require(const char *name) const {
    if (Signature *function = find<Signature>(name)) return function;
    throw Skipped(std::string("no function ") + name);
  }

private:
  void *handle_;
};

inline void check_code(const char *function, int code) {
  if (code != 0) throw std::runtime_error(std::string(function) + " returned " + std::to_string(code));
}

// A driver function that returns 0 or an error code. Calling it throws for an error.
template <class... Parameters> struct Call {
  Call(const Library &library, const char *name)
      : name(name), unchecked(library.find<int(Parameters...)>(name)) {}
  void operator()(Parameters... arguments) const {
    if (!unchecked) throw Skipped(std::string("the driver has no ") + name);
    check_code(name, unchecked(arguments...));
  }

  const char *name;
  int (*unchecked)(Parameters...);
};
