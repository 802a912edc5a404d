file(GLOB suite_sources CONFIGURE_DEPENDS *.c)
list(FILTER suite_sources EXCLUDE REGEX "/stress[^/]*$")
find_package(nlohmann_json REQUIRED)
add_executable(coaster_suite ${suite_sources} json_parse.cpp)
add_executable(coaster_stress suite.c stress.c stress_steps.c)
target_link_libraries(coaster_suite PRIVATE test_main nlohmann_json::nlohmann_json)
target_link_libraries(coaster_stress PRIVATE test_main)

find_file(POCL_ICD pocl.icd PATHS /etc/OpenCL/vendors)
find_library(OCLGRIND_ICD oclgrind-rt-icd PATH_SUFFIXES oclgrind)

# Sets `variable` to an environment in which the OpenCL loader lists only the named platforms.
function(opencl_platforms variable)
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/vendors/${variable}")
  file(MAKE_DIRECTORY "${folder}")
  if("pocl" IN_LIST ARGN AND POCL_ICD)
    file(COPY "${POCL_ICD}" DESTINATION "${folder}")
  endif()
  if("oclgrind" IN_LIST ARGN AND OCLGRIND_ICD)
    file(WRITE "${folder}/oclgrind.icd" "${OCLGRIND_ICD}\n")
  endif()
  # Older loaders need the last slash.
  set(${variable} "OCL_ICD_VENDORS=${folder}/" OCL_ICD_FILENAMES= PARENT_SCOPE)
endfunction()

opencl_platforms(no_opencl)
opencl_platforms(pocl pocl)
opencl_platforms(oclgrind oclgrind)
opencl_platforms(both_platforms pocl oclgrind)

# Registers `program` as the test `name`. DRIVERS are stand-ins from fake/. The test shows as disabled if a
# variable in NEEDS is unset.
function(add_run name program)
  cmake_parse_arguments(PARSE_ARGV 2 RUN "" "" "ARGS;ENVIRONMENT;DRIVERS;NEEDS")
  set(log "${CMAKE_CURRENT_BINARY_DIR}/${name}.oclgrind.log")
  add_test(NAME ${name}
           COMMAND sh "${CMAKE_CURRENT_SOURCE_DIR}/fail_on_log.sh" "${log}" $<TARGET_FILE:${program}> ${RUN_ARGS})
  list(TRANSFORM RUN_DRIVERS REPLACE ".+" "LD_LIBRARY_PATH=path_list_prepend:$<TARGET_FILE_DIR:\\0>")
  set_tests_properties(${name} PROPERTIES TIMEOUT 1200
    ENVIRONMENT "OCLGRIND_LOG=${log};${RUN_ENVIRONMENT}" ENVIRONMENT_MODIFICATION "${RUN_DRIVERS}")
  foreach(need IN LISTS RUN_NEEDS)
    if(NOT ${need})
      set_tests_properties(${name} PROPERTIES DISABLED TRUE)
    endif()
  endforeach()
endfunction()

set(two_devices "POCL_DEVICES=pthread pthread")
set(discrete FAKE_OPENCL=discrete)
# These touch gigabytes, so only suite.large runs them.
set(large ten_million_* large_buffers_*)
list(TRANSFORM large PREPEND ^ OUTPUT_VARIABLE not_large)

add_run(suite.native coaster_suite ARGS --devices native ${not_large} ENVIRONMENT ${no_opencl})
add_run(suite.pocl coaster_suite ARGS --devices opencl0,opencl1 ${not_large}
        ENVIRONMENT ${pocl} ${two_devices} NEEDS POCL_ICD)
add_run(suite.discrete coaster_suite ARGS --devices opencl:gpu ${not_large}
        ENVIRONMENT ${pocl} ${discrete} DRIVERS fake_opencl NEEDS POCL_ICD)
add_run(suite.oclgrind coaster_suite ARGS --devices opencl --light ${not_large}
        ENVIRONMENT ${oclgrind} NEEDS OCLGRIND_ICD)
add_run(suite.fake_cuda coaster_suite ARGS --devices cuda0,cuda1 ${not_large}
        ENVIRONMENT ${no_opencl} DRIVERS fake_cuda)
add_run(suite.mixed coaster_suite ARGS --devices native,opencl:gpu,cuda0 --routes
        ENVIRONMENT ${pocl} ${discrete} DRIVERS fake_cuda fake_opencl NEEDS POCL_ICD)
add_run(suite.two_platforms coaster_suite ARGS --devices native,opencl0,opencl1,cuda0 --routes --light
        ENVIRONMENT ${both_platforms} DRIVERS fake_cuda NEEDS POCL_ICD OCLGRIND_ICD)
add_run(suite.this_machine coaster_suite ARGS ${not_large})
add_run(suite.large coaster_suite ARGS --timeout 500 ${large})

add_run(stress.cpu coaster_stress ARGS --devices native,opencl0,opencl1 ENVIRONMENT ${pocl} ${two_devices} NEEDS POCL_ICD)
add_run(stress.fake_cuda coaster_stress ARGS --devices native,cuda0,cuda1 ENVIRONMENT ${no_opencl} DRIVERS fake_cuda)
add_run(stress.mixed coaster_stress ARGS --devices native,opencl:gpu,cuda0
        ENVIRONMENT ${pocl} ${discrete} DRIVERS fake_cuda fake_opencl NEEDS POCL_ICD)
