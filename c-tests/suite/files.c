/* Transfers from and to file descriptors. */
#include "suite.h"

#include <fcntl.h>
#include <unistd.h>

static temp_file new_file_holding(const void *bytes, size_t size) {
  temp_file file = new_temp_file();
  CHECK_EQ(pwrite(file.fd, bytes, size, 0), size);
  return file;
}

static void check_file(int fd, const void *expected, size_t size) {
  uint8_t *actual = new_bytes(size + 1, 0);
  CHECK_EQ(pread(fd, actual, size + 1, 0), size);
  CHECK_BYTES(actual, expected, size);
}

TEST(files_move_exact_bytes_and_keep_their_position) {
  foreach (place, where, ON_DEVICE, PINNED)
    foreach (size_t, size, 1, 4097, scaled(where == PINNED ? 2 * MIB : 21 * MIB, 100 * KIB) + 3) {
      note("%s memory, %zu bytes", place_name(where), size);
      size_t room = size + 20;
      temp_file file = new_file_holding(noise(room, 1), room);
      CHECK_EQ(lseek(file.fd, 5, SEEK_SET), 5);
      uint8_t *in_memory = new_copy(noise(room, 2), room), *in_file = new_copy(noise(room, 1), room);
      co_mem mem = new_placed(t, where, in_memory, room);
      OK(co_sync_in_file(mem, 3, file.fd, 11, size));
      memcpy(in_memory + 3, in_file + 11, size);
      CHECK_MEM(mem, 0, in_memory, room);
      OK(co_sync_out_file(mem, 1, file.fd, 7, size));
      memcpy(in_file + 7, in_memory + 1, size);
      check_file(file.fd, in_file, room);
      CHECK_EQ(lseek(file.fd, 0, SEEK_CUR), 5);
    }
}

TEST(file_offsets_pass_4_gib) {
  temp_file sparse = new_temp_file();
  co_mem copy = new_mem(t->backend, 100);
  OK(co_sync_out_file(new_mem_holding(t->backend, noise(100, 1), 100), 0, sparse.fd, 4 * GIB + 1, 100));
  CHECK_EQ(lseek(sparse.fd, 0, SEEK_END), 4 * GIB + 101);
  OK(co_sync_in_file(copy, 0, sparse.fd, 4 * GIB + 1, 100));
  CHECK_MEM(copy, 0, noise(100, 1), 100);
}

static int open_direct(temp_file file, int mode) {
  int direct = open(file.path, mode | O_DIRECT | O_CLOEXEC);
  if (direct < 0) SKIP("this file system has no O_DIRECT");
  return own_fd(direct);
}

TEST(file_opened_for_direct_io_works_at_any_alignment) {
  size_t size = scaled(3 * MIB, 64 * KIB);
  temp_file file = new_file_holding(noise(size, 1), size);
  int direct = open_direct(file, O_RDWR);
  co_mem mem = new_mem(t->backend, size);
  OK(co_sync_in_file(mem, 0, direct, 0, size));
  CHECK_MEM(mem, 0, noise(size, 1), size);
  OK(co_sync_in_file(mem, 1, direct, 3, size - 10));
  CHECK_MEM(mem, 1, noise(size, 1) + 3, size - 10);
  OK(co_sync_out_file(mem, 1, direct, 3, size - 10));
  check_file(file.fd, noise(size, 1), size);
}

TEST(direct_io_keeps_the_callers_locks_and_flags) {
  temp_file file = new_file_holding(noise(64 * KIB, 1), 64 * KIB);
  int direct = open_direct(file, O_RDWR), flags = fcntl(direct, F_GETFL);
  struct flock lock = {.l_type = F_WRLCK};
  CHECK_EQ(fcntl(direct, F_SETLK, &lock), 0);
  co_mem mem = new_mem(t->backend, 64 * KIB);
  OK(co_sync_in_file(mem, 0, direct, 0, 64 * KIB));
  OK(co_sync_out_file(mem, 1, direct, 3, 100));
  CHECK_EQ(fcntl(direct, F_GETFL), flags);
  /* Unlike F_GETLK, this sees the locks of its own process. */
  CHECK_EQ(fcntl(file.fd, F_OFD_GETLK, &lock), 0);
  CHECK_EQ(lock.l_type, F_WRLCK);
}

TEST(direct_io_is_exact_at_the_end_of_a_file) {
  foreach (size_t, offset, 0, 1, 512, 8 * KIB)
    foreach (size_t, size, 1, 512, 4097, 8 * KIB, scaled(2 * MIB, 64 * KIB), scaled(2 * MIB, 64 * KIB) + 5) {
      note("%zu bytes at offset %zu", size, offset);
      temp_file file = new_temp_file();
      uint8_t *expected = new_bytes(offset + size, 0);
      memcpy(expected + offset, noise(size + 1, 1) + 1, size);
      /* The memory is not aligned either. */
      co_mem mem = new_mem_holding(t->backend, noise(size + 1, 1), size + 1);
      OK(co_sync_out_file(mem, 1, open_direct(file, O_WRONLY), offset, size));
      check_file(file.fd, expected, offset + size);
      co_mem copy = new_mem(t->backend, size + 2);
      OK(co_sync_in_file(copy, 1, open_direct(file, O_RDONLY), offset, size));
      CHECK_MEM(copy, 1, expected + offset, size);
      CHECK_MEM_FILLED(copy, 0, 0, 1);
      CHECK_MEM_FILLED(copy, size + 1, 0, 1);
    }
}

enum { NEIGHBOURS = 4, RECORDS = 200, RECORD_BYTES = 333 };
typedef struct shared_file {
  co_mem records;
  int direct, flags, plain;
  atomic_int finished;
} shared_file;

/* The records of all neighbours take turns within each block. One of them does not use the library. */
static void write_records(size_t neighbour, shared_file *file) {
  const uint8_t *bytes = noise(RECORDS * RECORD_BYTES, 1);
  for (size_t at = neighbour * RECORD_BYTES; at < RECORDS * RECORD_BYTES; at += NEIGHBOURS * RECORD_BYTES) {
    if (neighbour == 0)
      CHECK_EQ(pwrite(file->plain, bytes + at, RECORD_BYTES, at), RECORD_BYTES);
    else
      OK(co_sync_out_file(file->records, at, file->direct, at, RECORD_BYTES));
    OK(co_sync_in_file(file->records, at, file->direct, at, RECORD_BYTES));
  }
}

static void count_finished(void *file) { ((shared_file *)file)->finished++; }

static void write_or_watch(size_t index, void *argument) {
  shared_file *file = argument;
  if (index < NEIGHBOURS) {
    defer(count_finished, file);
    write_records(index, file);
    return;
  }
  while (file->finished < NEIGHBOURS) {
    CHECK_EQ(fcntl(file->direct, F_GETFL), file->flags);
    pause_for(10e-6);
  }
}

TEST(direct_io_spares_its_neighbours_and_never_changes_the_descriptor) {
  size_t size = RECORDS * RECORD_BYTES;
  temp_file file = new_temp_file();
  int direct = open_direct(file, O_RDWR);
  shared_file shared = {new_mem_holding(t->backend, noise(size, 1), size), direct, fcntl(direct, F_GETFL),
                        file.fd, 0};
  size_t descriptors = descriptor_count();
  run_threads(NEIGHBOURS + 1, write_or_watch, &shared);
  check_file(file.fd, noise(size, 1), size);
  CHECK_MEM(shared.records, 0, noise(size, 1), size);
  CHECK_EQ(descriptor_count(), descriptors);
}

TEST(short_file_fails_and_exposes_no_earlier_bytes) {
  foreach (uint32_t, flags, 0, CO_MEM_PINNED)
    foreach (size_t, size, 4 * KIB, scaled(6 * MIB, 100 * KIB)) {
      note("%zu bytes, flags 0x%x", size, flags);
      temp_file file = new_file_holding(new_bytes(size / 2, 'f'), size / 2);
      OK(co_free(new_mem_holding(t->backend, new_bytes(size, 0xee), size)));
      dirty_pool(t, size, flags);
      co_mem mem = new_mem_with(t->backend, size, flags);
      FAILS(CO_ERR_IO, co_sync_in_file(mem, 0, file.fd, 0, size));
      uint8_t *after = new_bytes(size, 0);
      OK(co_sync_out(mem, 0, after, size));
      CHECK(!memchr(after, 0xee, size));
      CHECK_FILLED(after + size / 2, 0, size / 2);
    }
}

TEST(unusable_descriptors_give_the_cause) {
  size_t size = scaled(3 * MIB, 8 * KIB);
  co_mem mem = new_mem_holding(t->backend, noise(size, 1), size);
  temp_file file = new_file_holding(noise(size, 2), size);
  int ends[2];
  CHECK_EQ(pipe2(ends, O_CLOEXEC), 0);
  own_fd(ends[0]);
  own_fd(ends[1]);
  FAILS(CO_ERR_IO, co_sync_in_file(mem, 0, ends[0], 0, size));
  FAILS(CO_ERR_IO, co_sync_out_file(mem, 0, ends[1], 0, size));
  CHECK(strstr(co_last_error(), "seek") || strstr(co_last_error(), "pipe"));
  FAILS(CO_ERR_IO, co_sync_out_file(mem, 0, own_fd(open(file.path, O_WRONLY | O_APPEND)), 0, size));
  CHECK(strcasestr(co_last_error(), "append"));
  FAILS(CO_ERR_IO, co_sync_out_file(mem, 0, own_fd(open(file.path, O_RDONLY)), 0, size));
  FAILS(CO_ERR_IO, co_sync_in_file(mem, 0, own_fd(open(file.path, O_WRONLY)), 0, size));
  FAILS(CO_ERR_IO, co_sync_in_file(mem, 0, own_fd(open("/", O_RDONLY)), 0, size));
  FAILS(CO_ERR_IO, co_sync_out_file(mem, 0, own_fd(open("/dev/full", O_WRONLY)), 0, size));
  SAYS("No space left");
  check_file(file.fd, noise(size, 2), size);
  CHECK_MEM(mem, 0, noise(size, 1), size);
  OK(co_sync_in_file(mem, 0, own_fd(open(file.path, O_RDWR | O_APPEND)), 0, size));
  CHECK_MEM(mem, 0, noise(size, 2), size);
}
