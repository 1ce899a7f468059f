# `cmake --install`: the static library, its header and pkg-config file, and the program.
include(GNUInstallDirs)
file(RELATIVE_PATH prefix_from_pkgconfig ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
configure_file(cmake/keepquant.pc.in keepquant.pc @ONLY)

install(TARGETS keepquant)
install(FILES include/keepquant.h TYPE INCLUDE)
install(FILES ${PROJECT_BINARY_DIR}/keepquant.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
install(FILES LICENSE TYPE DOC)
install(FILES src/format/codebooks/LICENSE TYPE DOC RENAME LICENSE.ggml)
if(KEEPQUANT_PROGRAMS)
  install(TARGETS keepquant_program)
endif()
