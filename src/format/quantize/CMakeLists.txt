file(GLOB sources CONFIGURE_DEPENDS *.c)
target_sources(keepquant PRIVATE ${sources})
