/* Makes the text of a delta valid UTF-8. */
#ifndef PYOBSERVER_UTF8_H
#define PYOBSERVER_UTF8_H

#include <stdbool.h>
#include <stddef.h>

/* Replace each surrogate by U+FFFD, which is as long. False if anything else is wrong. */
bool utf8_mend(unsigned char *bytes, size_t length);

#endif
