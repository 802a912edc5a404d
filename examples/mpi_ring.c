/* MPI ranks pass a row of a tensor around a ring. Each rank's tensor lives on its device, and only the rows
 * that are sent and received visit the host, so any MPI will do. Run with: mpiexec -n 2 mpi_ring */
#include "example.h"

#include <mpi.h>

enum {
  OWN_ROWS = 8,
  HALO_ROW = OWN_ROWS,
  ROWS = OWN_ROWS + 1,
  COLUMNS = 1024,
  ROW_SIZE = COLUMNS * sizeof(int32_t)
};

static int32_t value_of(int rank, size_t row) { return 100 * (rank + 1) + (int32_t)row; }

static void fill_own_rows(co_tensor table, co_backend device, int rank) {
  co_mem loan;
  check(co_tensor_acquire(table, device, CO_READ_WRITE, &loan));
  for (size_t row = 0; row < OWN_ROWS; row++) {
    const int32_t value = value_of(rank, row);
    check(co_fill(loan, row * ROW_SIZE, ROW_SIZE, &value, sizeof value, CO_BLOCKING));
  }
  check(co_free(loan));
}

static void exchange(co_tensor table, co_backend host, int previous, int next) {
  const co_tensor edge = slice_of(table, 0, 1), halo = slice_of(table, HALO_ROW, ROWS);
  co_mem edge_loan, halo_loan;
  const void *outgoing = borrow(edge, host, CO_READ, &edge_loan);
  void *incoming = borrow(halo, host, CO_DISCARD, &halo_loan);
  MPI_Sendrecv(outgoing, COLUMNS, MPI_INT32_T, previous, 0, incoming, COLUMNS, MPI_INT32_T, next, 0,
               MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  check(co_free(edge_loan));
  check(co_free(halo_loan));
  check(co_tensor_free(edge));
  check(co_tensor_free(halo));
}

static void compare_on_device(co_tensor table, co_backend device, int rank, int next) {
  static int32_t rows[ROWS][COLUMNS];
  co_mem loan;
  check(co_tensor_acquire(table, device, CO_READ, &loan));
  check(co_sync_out(loan, 0, rows, sizeof rows));
  check(co_free(loan));
  for (size_t row = 0; row < ROWS; row++)
    for (size_t column = 0; column < COLUMNS; column++)
      expect(rows[row][column] == (row == HALO_ROW ? value_of(next, 0) : value_of(rank, row)),
             "the device holds this rank's rows and the next rank's first");
}

int main(int argc, char **argv) {
  int rank, ranks;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  expect(ranks > 1, "mpiexec starts two ranks or more");
  const int previous = (rank + ranks - 1) % ranks, next = (rank + 1) % ranks;

  const co_backend device = open_backend(CO_AUTO), host = open_backend(CO_NATIVE);
  co_tensor table;
  check(co_tensor_new(CO_I32, (size_t[]){ROWS, COLUMNS}, 2, &table));
  fill_own_rows(table, device, rank);
  exchange(table, host, previous, next);
  compare_on_device(table, device, rank, next);
  printf("Rank %d has rank %d's row on %s.\n", rank, next, device_of(device).name);

  check(co_tensor_free(table));
  check(co_backend_free(device));
  check(co_backend_free(host));
  MPI_Finalize();
  return 0;
}
