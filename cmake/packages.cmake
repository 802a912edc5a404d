# What cpack makes: a tarball, and a .deb where dpkg can work out its dependencies.
set(CPACK_GENERATOR TGZ)
find_program(COASTER_DPKG_SHLIBDEPS dpkg-shlibdeps)
if(COASTER_DPKG_SHLIBDEPS)
  list(APPEND CPACK_GENERATOR DEB)
endif()

set(CPACK_PACKAGE_FILE_NAME coaster-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_CONTACT "Coaster maintainers")
set(CPACK_PACKAGE_DESCRIPTION "The shared and static libraries, the C and C++ headers and the coaster command.")

set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION libs)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS_POLICY ">=")
set(CPACK_DEBIAN_PACKAGE_SUGGESTS libopencl1)

include(CPack)
