add_executable(coaster_robustness
  beside_captures.c capture_rules.c captures.c cuda_copy_kernels.c cuda_reset.c
  children.c cuda_context.c exit.c fake_driver.c fork.c resources.c scene.c scenes.c start_up.c sweep.c)
target_link_libraries(coaster_robustness PRIVATE test_main)
add_library(hide_drivers MODULE hide_drivers.c)
add_dependencies(coaster_robustness hide_drivers fake_cuda fake_cuda_incomplete fake_opencl)

add_executable(coaster_reload reload.c)
target_include_directories(coaster_reload PRIVATE $<TARGET_PROPERTY:coaster::coaster,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(coaster_reload PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

add_executable(coaster_planted_faults planted_faults.c)
target_link_libraries(coaster_planted_faults PRIVATE test_main)

# Only the program is instrumented, as when a user links the installed library.
add_executable(coaster_planted_faults_asan planted_faults.c)
target_link_libraries(coaster_planted_faults_asan PRIVATE test_main)
target_compile_options(coaster_planted_faults_asan PRIVATE -fsanitize=address)
target_link_options(coaster_planted_faults_asan PRIVATE -fsanitize=address)

function(add_asan_test fault report)
  add_test(NAME robustness.asan_${fault} COMMAND coaster_planted_faults_asan --no-fork --devices native ${fault})
  set_tests_properties(robustness.asan_${fault} PROPERTIES ENVIRONMENT COASTER_POOL=off LABELS robustness
                       PASS_REGULAR_EXPRESSION "AddressSanitizer: ${report}")
endfunction()
add_asan_test(block_overrun heap-buffer-overflow)
add_asan_test(block_use_after_free heap-use-after-free)

# add_robustness_test(NAME [DISCRETE_OPENCL] COMMAND ...) runs on the fake CUDA driver and the OpenCL shim.
function(add_robustness_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test DISCRETE_OPENCL "" COMMAND)
  set(environment "LD_LIBRARY_PATH=path_list_prepend:$<TARGET_FILE_DIR:fake_cuda>"
                  "LD_LIBRARY_PATH=path_list_prepend:$<TARGET_FILE_DIR:fake_opencl>")
  if(test_DISCRETE_OPENCL)
    list(APPEND environment FAKE_OPENCL=set:discrete)
  endif()
  add_test(NAME ${name} COMMAND ${test_COMMAND})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT_MODIFICATION "${environment}" LABELS robustness TIMEOUT 900)
endfunction()

add_robustness_test(robustness.native COMMAND coaster_robustness --devices native)
set(once_only ^no_driver_* ^driver_* ^empty_platform_* ^start_up_*)
add_robustness_test(robustness.cuda COMMAND coaster_robustness --devices cuda0 ${once_only})
add_robustness_test(robustness.opencl COMMAND coaster_robustness --devices opencl0 ${once_only})
add_robustness_test(robustness.discrete_opencl DISCRETE_OPENCL
                    COMMAND coaster_robustness --devices opencl0 sweep_* staging_* idle_* exit_with_work_*)
add_robustness_test(robustness.reload COMMAND coaster_reload $<TARGET_FILE:coaster::coaster>)

add_robustness_test(robustness.valgrind COMMAND
                    "${CMAKE_CURRENT_SOURCE_DIR}/sanitize" valgrind "${PROJECT_BINARY_DIR}" --devices native,cuda0)

add_subdirectory(fuzz)
