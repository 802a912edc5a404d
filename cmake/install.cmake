# The install rules. Every path in the prefix is relative, so that the prefix can be moved.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(config_dir "${CMAKE_INSTALL_LIBDIR}/cmake/coaster")
configure_package_config_file(cmake/coaster-config.cmake.in coaster-config.cmake
  INSTALL_DESTINATION "${config_dir}"
  PATH_VARS CMAKE_INSTALL_LIBDIR CMAKE_INSTALL_INCLUDEDIR
  NO_SET_AND_CHECK_MACRO)
write_basic_package_version_file(coaster-config-version.cmake COMPATIBILITY SameMajorVersion)

file(RELATIVE_PATH library_to_headers "${CMAKE_INSTALL_FULL_LIBDIR}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
list(TRANSFORM _coaster_system_libraries PREPEND -l OUTPUT_VARIABLE system_link_flags)
list(JOIN system_link_flags " " system_link_flags)
configure_file(cmake/coaster.pc.in coaster.pc @ONLY)

install(FILES "${library_dir}/${real_name}" "${library_dir}/${soname}"
  DESTINATION "${CMAKE_INSTALL_LIBDIR}" COMPONENT coaster-runtime)
install(FILES "${library_dir}/libcoaster.so" "${library_dir}/libcoaster.a"
  DESTINATION "${CMAKE_INSTALL_LIBDIR}" COMPONENT coaster-development)
install(FILES include/coaster.h include/coaster.hpp include/coaster_ffi.h
  DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}" COMPONENT coaster-development)
install(FILES cmake/coaster-targets.cmake
              "${PROJECT_BINARY_DIR}/coaster-config.cmake" "${PROJECT_BINARY_DIR}/coaster-config-version.cmake"
  DESTINATION "${config_dir}" COMPONENT coaster-development)
install(FILES "${PROJECT_BINARY_DIR}/coaster.pc"
  DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig" COMPONENT coaster-development)

if(COASTER_BUILD_COMMAND)
  file(RELATIVE_PATH command_to_library "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBDIR}")
  set_target_properties(coaster-command PROPERTIES INSTALL_RPATH "$ORIGIN/${command_to_library}")
  install(TARGETS coaster-command RUNTIME COMPONENT coaster-runtime)
endif()
