add_library(fuzz_machine STATIC machine.c objects.c owners.c transfers.c)
target_link_libraries(fuzz_machine PUBLIC test_support)
add_dependencies(fuzz_machine fake_cuda)

add_executable(coaster_fuzz_replay replay.c)
target_link_libraries(coaster_fuzz_replay PRIVATE fuzz_machine)
add_robustness_test(robustness.fuzz_replay COMMAND coaster_fuzz_replay)
file(GLOB inputs CONFIGURE_DEPENDS inputs/*)
add_robustness_test(robustness.fuzz_inputs COMMAND coaster_fuzz_replay ${inputs})

# The script `run` sets this, and swaps in an instrumented library that calls back into the program.
if(LIBFUZZER)
  add_executable(coaster_fuzz EXCLUDE_FROM_ALL libfuzzer_entry.c)
  target_link_libraries(coaster_fuzz PRIVATE fuzz_machine "${LIBFUZZER}" stdc++ m)
  set_target_properties(coaster_fuzz PROPERTIES ENABLE_EXPORTS ON)
endif()
