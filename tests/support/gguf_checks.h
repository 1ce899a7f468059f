/* Checks of GGUF files on disk, and an empty working folder for each test that writes some. */
#pragma once

#include "keepquant.h"

kq_file *opened(const char *path);
void assert_path_refused(const char *path, kq_status status, const char *message);

/* The file has these tensors, in this order, and each is filled with its one-letter name. */
void assert_own_bytes(const kq_file *file, const char *names);

int enter_folder(void **state);
int remove_folder(void **state);
#define IN_FOLDER(test) cmocka_unit_test_setup_teardown(test, enter_folder, remove_folder)
