# What `cmake --install` gives. No installed file names its prefix, so the tree can be moved.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

install(TARGETS keepquant keepquant_shared EXPORT keepquant INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES include/keepquant.h TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)
install(FILES src/format/codebooks/LICENSE TYPE DOC RENAME LICENSE.ggml)

file(RELATIVE_PATH prefix_from_pkgconfig ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
list(JOIN KQ_LINK_FLAGS " " private_libraries)
configure_file(cmake/keepquant.pc.in keepquant.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/keepquant.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/keepquant)
write_basic_package_version_file(keepquantConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/keepquantConfigVersion.cmake DESTINATION ${package_folder})
install(EXPORT keepquant NAMESPACE keepquant:: FILE keepquantConfig.cmake DESTINATION ${package_folder})

if(KEEPQUANT_PROGRAMS)
  install(TARGETS keepquant_program)
  install(FILES cmake/completion.bash DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions RENAME keepquant)
endif()

# The man page is the program's own help, so it takes a program that runs here.
if(KEEPQUANT_PROGRAMS AND NOT CMAKE_CROSSCOMPILING)
  set(page ${PROJECT_BINARY_DIR}/keepquant.1)
  add_custom_command(
    OUTPUT ${page}
    COMMAND ${CMAKE_COMMAND} -DPROGRAM=$<TARGET_FILE:keepquant_program> -DPAGE=${page} -P cmake/man_page.cmake
    DEPENDS keepquant_program cmake/man_page.cmake cmake/keepquant.1.in
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
    VERBATIM)
  add_custom_target(keepquant_man_page ALL DEPENDS ${page})
  install(FILES ${page} DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
endif()

# Only with `--component python`, as pip asks: the Python package, with its own copy of the library and the header.
set(in_package DESTINATION keepquant COMPONENT python EXCLUDE_FROM_ALL)
install(DIRECTORY python/keepquant/ ${in_package} PATTERN __pycache__ EXCLUDE)
install(FILES include/keepquant.h ${in_package})
install(PROGRAMS $<TARGET_FILE:keepquant_shared> RENAME libkeepquant.so ${in_package})
