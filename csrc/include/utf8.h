/* Makes the text of a delta valid UTF-8. */
#ifndef PYOBSERVER_UTF8_H
#define PYOBSERVER_UTF8_H

#include <stdbool.h>
#include <stddef.h>

/* Replace each surrogate by U+FFFD, which has the same length. Returns false if the text is invalid
 * in any other way. */
bool utf8_mend(unsigned char *bytes, size_t length);

#endif
