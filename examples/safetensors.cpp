// Loads every tensor of a safetensors file straight to the best device, and compares it with the file.
// The format is a little-endian 64-bit length, that many bytes of JSON, and then the tensors' bytes.
#include <coaster.hpp>
#include <cstdio>
#include <iostream>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>

namespace {

constexpr uint64_t length_size = 8, longest_header = 100'000'000;

const std::map<std::string, co_dtype> dtypes = {
    {"U8", CO_U8},   {"U16", CO_U16},   {"U32", CO_U32},         {"U64", CO_U64},
    {"I8", CO_I8},   {"I16", CO_I16},   {"I32", CO_I32},         {"I64", CO_I64},
    {"F16", CO_F16}, {"BF16", CO_BF16}, {"F32", CO_F32},         {"F64", CO_F64},
    {"C64", CO_C64}, {"BOOL", CO_BOOL}, {"F8_E4M3", CO_F8_E4M3}, {"F8_E5M2", CO_F8_E5M2}};

std::vector<unsigned char> read_at(FILE *file, uint64_t offset, size_t size) {
  std::vector<unsigned char> bytes(size);
  if (fseeko(file, static_cast<off_t>(offset), SEEK_SET) != 0 ||
      std::fread(bytes.data(), 1, size, file) != size)
    throw std::runtime_error("the file ends too soon");
  return bytes;
}

uint64_t read_header_length(FILE *file) {
  uint64_t length = 0;
  const auto bytes = read_at(file, 0, length_size);
  for (size_t i = 0; i < length_size; i++) length |= uint64_t{bytes[i]} << 8 * i;
  if (length > longest_header) throw std::runtime_error("this is no safetensors file");
  return length;
}

coaster::Tensor describe(const std::string &name, const nlohmann::json &entry) {
  const std::string dtype = entry.at("dtype");
  if (!dtypes.count(dtype)) throw std::runtime_error(name + " has the unknown type " + dtype);
  coaster::Tensor tensor(dtypes.at(dtype), entry.at("shape").get<std::vector<size_t>>());
  const auto [begin, end] = entry.at("data_offsets").get<std::array<uint64_t, 2>>();
  if (end < begin || end > INT64_MAX || end - begin != tensor.info().size)
    throw std::runtime_error("the offsets of " + name + " do not fit its shape");
  return tensor;
}

std::map<std::string, coaster::Tensor> load(FILE *file, const coaster::Backend &backend) {
  const uint64_t header_length = read_header_length(file);
  const auto header = nlohmann::json::parse(read_at(file, length_size, header_length));

  std::map<std::string, coaster::Tensor> tensors;
  for (const auto &[name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    const coaster::Tensor &tensor = tensors[name] = describe(name, entry);
    const uint64_t offset = length_size + header_length + entry.at("data_offsets").at(0).get<uint64_t>();
    const coaster::Memory loan = tensor.acquire(backend, CO_DISCARD);
    coaster::check(co_sync_in_file(loan, 0, fileno(file), offset, loan.size()));

    if (loan.to_vector<unsigned char>() != read_at(file, offset, loan.size()))
      throw std::runtime_error(name + " differs from the file");
    std::cout << name << ": " << entry.at("dtype").get<std::string>() << entry.at("shape") << '\n';
  }
  return tensors;
}

} // namespace

int main(int argc, char **argv) try {
  if (argc != 2) throw std::runtime_error("usage: safetensors FILE");
  const std::unique_ptr<FILE, int (*)(FILE *)> file(std::fopen(argv[1], "rb"), std::fclose);
  if (!file) throw std::system_error(errno, std::generic_category(), argv[1]);
  const coaster::Backend backend;
  const auto tensors = load(file.get(), backend);
  std::cout << tensors.size() << " tensors are on " << backend.info().name << '\n';
} catch (const coaster::Error &error) {
  std::cerr << error.what() << '\n';
  return error.status() == CO_ERR_UNAVAILABLE ? 77 : 1; // 77 tells CTest that the example was skipped
} catch (const std::exception &error) {
  std::cerr << error.what() << '\n';
  return 1;
}
