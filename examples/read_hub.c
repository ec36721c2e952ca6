/* Prints the events of a hub, one to a line, until its producers have ended.
 *
 *   include=$(python -c 'import pyobserver; print(pyobserver.get_include())')
 *   cc -O2 -I"$include" read_hub.c $(find "$include" -name '*.c') -o read_hub
 *   ./read_hub chat
 */
#include <inttypes.h>
#include <stdio.h>

#include <pyobserver.h>

/* A model's text may hold line ends and a terminal's escape codes. */
static void print_field(struct pyobserver_text text) {
    for (size_t i = 0; i < text.length; i++) {
        unsigned char byte = (unsigned char)text.bytes[i];
        printf(byte < ' ' || byte > '~' || byte == '\\' ? "\\x%02x" : "%c", byte);
    }
    putchar('\t');
}

static void print_event(const struct pyobserver_event *event) {
    print_field(event->producer);
    printf("%" PRIu64 "\t%" PRIu64 "\t", event->seq, event->missed);
    print_field(event->run_id);
    print_field(event->kind);
    print_field(event->payload);
    for (size_t i = 0; i < event->token_count; i++)
        printf("%" PRId32 ":%.9g ", event->token_ids[i], event->logprobs[i]);
    putchar('\n');
}

int main(int count, char **arguments) {
    if (count != 2) {
        fprintf(stderr, "usage: read_hub NAME\n");
        return 2;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    pyobserver_reader *reader;
    struct pyobserver_event event;
    enum pyobserver_status status =
        pyobserver_attach(&reader, arguments[1], PYOBSERVER_OLDEST, 5000);
    while (status == PYOBSERVER_OK &&
           (status = pyobserver_recv(reader, &event, -1)) == PYOBSERVER_OK)
        print_event(&event);
    if (status == PYOBSERVER_CLOSED)
        fprintf(stderr, "missed %" PRIu64 "\n", pyobserver_missed(reader));
    else
        fprintf(stderr, "%s\n", pyobserver_error(reader));
    pyobserver_close(reader);
    return status != PYOBSERVER_CLOSED;
}
