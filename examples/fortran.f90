! A round trip to the best device through ISO_C_BINDING.
module coaster
  use, intrinsic :: iso_c_binding
  implicit none

  type, bind(c) :: co_backend
    integer(c_int64_t) :: id = 0
  end type
  type, bind(c) :: co_mem
    integer(c_int64_t) :: id = 0
  end type

  interface
    integer(c_int32_t) function co_backend_new(config, backend) bind(c)
      import
      type(c_ptr), value :: config
      type(co_backend), intent(inout) :: backend
    end function
    integer(c_int32_t) function co_backend_free(backend) bind(c)
      import
      type(co_backend), value :: backend
    end function
    integer(c_int32_t) function co_alloc(backend, size, memory) bind(c)
      import
      type(co_backend), value :: backend
      integer(c_size_t), value :: size
      type(co_mem), intent(inout) :: memory
    end function
    integer(c_int32_t) function co_free(memory) bind(c)
      import
      type(co_mem), value :: memory
    end function
    integer(c_int32_t) function co_sync_in(memory, offset, source, size) bind(c)
      import
      type(co_mem), value :: memory
      integer(c_size_t), value :: offset, size
      type(*), intent(in) :: source(*)
    end function
    integer(c_int32_t) function co_sync_out(memory, offset, destination, size) bind(c)
      import
      type(co_mem), value :: memory
      integer(c_size_t), value :: offset, size
      type(*), intent(inout) :: destination(*)
    end function
    type(c_ptr) function co_last_error() bind(c)
      import
    end function
    integer(c_size_t) function strlen(text) bind(c)
      import
      type(c_ptr), value :: text
    end function
  end interface

contains

  subroutine check(status)
    integer(c_int32_t), intent(in) :: status
    character(kind=c_char), pointer :: message(:)
    if (status == 0) return
    call c_f_pointer(co_last_error(), message, [strlen(co_last_error())])
    print *, message
    error stop
  end subroutine
end module

program round_trip
  use coaster
  implicit none
  integer, parameter :: rows = 40, columns = 25
  real(c_double) :: matrix(rows, columns), column(rows)
  type(co_backend) :: backend
  type(co_mem) :: memory
  integer :: i

  matrix = reshape([(real(i, c_double), i = 1, size(matrix))], shape(matrix))
  call check(co_backend_new(c_null_ptr, backend))
  call check(co_alloc(backend, c_sizeof(matrix), memory))
  call check(co_sync_in(memory, 0_c_size_t, matrix, c_sizeof(matrix)))

  ! Offsets count bytes from 0, so the third column starts two columns in.
  call check(co_sync_out(memory, 2 * c_sizeof(column), column, c_sizeof(column)))
  if (any(nint(column) /= nint(matrix(:, 3)))) error stop "The column came back changed."
  print "(a)", "Uploaded a matrix and downloaded its third column."

  call check(co_free(memory))
  call check(co_backend_free(backend))
end program
