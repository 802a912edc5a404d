# Builds the examples against an installed Coaster; ctest runs them. Each checks its own result, and one that
# this machine cannot build or run is reported as skipped.
cmake_minimum_required(VERSION 3.21)
project(coaster-examples LANGUAGES C CXX)

find_package(coaster 0.1 REQUIRED)
enable_testing()
set(CMAKE_C_STANDARD 11)
set(CMAKE_CXX_STANDARD 17)
add_compile_options(-Wall -Wextra)
link_libraries(coaster::coaster)

function(run name)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 120)
endfunction()

function(run_on_each_framework name)
  foreach(framework native opencl cuda)
    run(${name}.${framework} ${ARGN})
    set_property(TEST ${name}.${framework} APPEND PROPERTY ENVIRONMENT COASTER_FRAMEWORK=${framework})
  endforeach()
endfunction()

function(skip name missing)
  message(STATUS "The ${name} example is skipped: it needs ${missing}")
  run(${name} sh -c "echo 'Skipped: needs ${missing}'\nexit 77")
endfunction()

foreach(name demo pipeline stencil out_of_core)
  add_executable(${name} ${name}.c)
  run_on_each_framework(${name} ${name})
endforeach()
set_property(TEST stencil.opencl APPEND PROPERTY ENVIRONMENT "POCL_DEVICES=pthread pthread")

add_executable(saxpy saxpy.cpp)
run(saxpy saxpy)

find_path(JSON_INCLUDE_DIR nlohmann/json.hpp)
if(JSON_INCLUDE_DIR)
  add_executable(safetensors safetensors.cpp)
  target_include_directories(safetensors SYSTEM PRIVATE "${JSON_INCLUDE_DIR}")
  run_on_each_framework(safetensors safetensors "${PROJECT_SOURCE_DIR}/sample.safetensors")
else()
  skip(safetensors "nlohmann/json.hpp")
endif()

# NVIDIA's Python wheels hold these libraries under their versioned names only.
find_package(CUDAToolkit QUIET)
find_path(CUDART_INCLUDE_DIR cuda_runtime_api.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
find_path(CUBLAS_INCLUDE_DIR cublas_v2.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
find_library(CUDART_LIBRARY NAMES cudart libcudart.so.13 libcudart.so.12 HINTS ${CUDAToolkit_LIBRARY_DIR})
find_library(CUBLAS_LIBRARY NAMES cublas libcublas.so.13 libcublas.so.12 HINTS ${CUDAToolkit_LIBRARY_DIR})
if(CUDART_INCLUDE_DIR AND CUBLAS_INCLUDE_DIR AND CUDART_LIBRARY AND CUBLAS_LIBRARY)
  add_executable(cublas_gemm cublas_gemm.c)
  target_include_directories(cublas_gemm SYSTEM PRIVATE "${CUDART_INCLUDE_DIR}" "${CUBLAS_INCLUDE_DIR}")
  target_link_libraries(cublas_gemm PRIVATE "${CUBLAS_LIBRARY}" "${CUDART_LIBRARY}")
  run(cublas_gemm cublas_gemm)
else()
  skip(cublas_gemm "the CUDA toolkit with cuBLAS")
endif()

find_package(MPI QUIET COMPONENTS C)
if(MPI_FOUND AND MPIEXEC_EXECUTABLE)
  add_executable(mpi_ring mpi_ring.c)
  target_link_libraries(mpi_ring PRIVATE MPI::MPI_C)
  # Open MPI's settings: both ranks on this machine, over shared memory, however few cores it has.
  set(mpi_environment OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader OMPI_MCA_oob_tcp_if_include=lo
                      OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe)
  execute_process(COMMAND id -u OUTPUT_VARIABLE user OUTPUT_STRIP_TRAILING_WHITESPACE)
  if(user STREQUAL 0) # as in a container
    list(APPEND mpi_environment OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1)
  endif()
  run_on_each_framework(mpi_ring env ${mpi_environment}
                        "${MPIEXEC_EXECUTABLE}" ${MPIEXEC_NUMPROC_FLAG} 2 $<TARGET_FILE:mpi_ring>)
else()
  skip(mpi_ring "MPI")
endif()

include(CheckLanguage)
check_language(Fortran)
if(CMAKE_Fortran_COMPILER)
  enable_language(Fortran)
  add_executable(fortran fortran.f90)
  run(fortran fortran)
else()
  skip(fortran "a Fortran compiler")
endif()

set(ffi_arguments $<TARGET_PROPERTY:coaster::coaster,INTERFACE_INCLUDE_DIRECTORIES>/coaster_ffi.h
                  $<TARGET_FILE:coaster::coaster>)

find_program(LUAJIT luajit)
if(LUAJIT)
  run(luajit "${LUAJIT}" "${PROJECT_SOURCE_DIR}/luajit.lua" ${ffi_arguments})
else()
  skip(luajit "LuaJIT")
endif()

# The system's cffi package serves only the system's Python, which need not be first on the PATH.
execute_process(
  COMMAND sh -c "for python in python3 /usr/bin/python3; do $python -c 'import cffi' && command -v $python && break; done"
  OUTPUT_VARIABLE python_with_cffi OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(python_with_cffi)
  run(python_cffi "${python_with_cffi}" "${PROJECT_SOURCE_DIR}/python_cffi.py" ${ffi_arguments})
else()
  skip(python_cffi "Python with cffi")
endif()
