# What belongs to the program around the library: its signals and its threads.
add_executable(coaster_host placement.c signals.c threads.c ../robustness/children.c)
target_include_directories(coaster_host PRIVATE ../robustness)
target_link_libraries(coaster_host PRIVATE test_main)

add_test(NAME host.this_machine COMMAND coaster_host)
add_test(NAME host.fake_cuda COMMAND coaster_host --devices cuda0)
set_tests_properties(host.this_machine host.fake_cuda PROPERTIES TIMEOUT 900)
set_tests_properties(host.fake_cuda PROPERTIES
  ENVIRONMENT_MODIFICATION "LD_LIBRARY_PATH=path_list_prepend:$<TARGET_FILE_DIR:fake_cuda>")

# A libOpenCL.so.1 in front of the system's. The names are equal, so it depends on that one by its path,
# which the linker takes from an empty library's soname.
file(CONFIGURE OUTPUT empty.c CONTENT "typedef int nothing;\n")
add_library(loader_by_path SHARED "${CMAKE_CURRENT_BINARY_DIR}/empty.c")
set_target_properties(loader_by_path PROPERTIES NO_SONAME TRUE LINK_OPTIONS "LINKER:-soname,${SYSTEM_OPENCL_LOADER}")
add_library(rude_driver SHARED rude_driver.c)
set_target_properties(rude_driver PROPERTIES OUTPUT_NAME OpenCL SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY rude_driver)
target_link_libraries(rude_driver PRIVATE -Wl,--no-as-needed $<TARGET_FILE:loader_by_path> ${CMAKE_DL_LIBS})
add_dependencies(rude_driver loader_by_path)
add_dependencies(coaster_host rude_driver fake_cuda)
