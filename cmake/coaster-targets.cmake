# Defines the targets for the build tree and for an installed prefix, so that the two cannot differ.

# What Rust's standard library needs from the system.
set(_coaster_system_libraries pthread dl m rt util)

# Further arguments go to add_library.
function(_coaster_add_targets library_dir include_dir real_name soname)
  add_library(coaster::coaster SHARED IMPORTED ${ARGN})
  set_target_properties(coaster::coaster PROPERTIES
    IMPORTED_LOCATION "${library_dir}/${real_name}"
    IMPORTED_SONAME ${soname}
    INTERFACE_INCLUDE_DIRECTORIES "${include_dir}")

  add_library(coaster::static STATIC IMPORTED ${ARGN})
  set_target_properties(coaster::static PROPERTIES
    IMPORTED_LOCATION "${library_dir}/libcoaster.a"
    INTERFACE_INCLUDE_DIRECTORIES "${include_dir}"
    INTERFACE_LINK_LIBRARIES "${_coaster_system_libraries}")
endfunction()
