add_library(test_support STATIC
  check.c data.c foreign.c graph.c kernel_sources.c kernels.c owned.c partner.c process.c stall.c targets.c)
target_include_directories(test_support PUBLIC .)
target_compile_definitions(test_support PUBLIC _GNU_SOURCE)
target_link_libraries(test_support PUBLIC coaster::coaster fake_controls Threads::Threads ${CMAKE_DL_LIBS})
set_source_files_properties(kernel_sources.c PROPERTIES
  COMPILE_DEFINITIONS "KERNEL_FOLDER=\"${CMAKE_CURRENT_SOURCE_DIR}\""
  OBJECT_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/kernels.cl;${CMAKE_CURRENT_SOURCE_DIR}/kernels.cu;${CMAKE_CURRENT_SOURCE_DIR}/kernels.ptx")

add_library(test_main STATIC child.c main.c runner.c)
target_link_libraries(test_main PUBLIC test_support)
