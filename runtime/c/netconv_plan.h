/* A plan, as netconv_load.c reads it. The records are those of runtime/plan/ in netconv's Python source.
 *
 * A `Name` is the number of one of the plan's texts. A `SizeRef` is an index into its specialization's `sizes`: a
 * register of the size program from 0 up, and a literal from -1 down. */
#ifndef NETCONV_PLAN_H
#define NETCONV_PLAN_H

#include "netconv.h"

#define LIST(Type) struct { int count; Type *at; }
#define EACH(Type, item, list) for (Type *item = (list).at; item < (list).at + (list).count; item++)
#define NONE (-1)
#define FINGERPRINT_SUMS 8

typedef int Name;
typedef int SizeRef;
typedef LIST(int) Ints;
typedef struct { const char *chars; int length; } Text; /* followed by a zero byte, and it may hold others */
typedef struct { int64_t whole; double real; } Number;  /* one number in both forms */
typedef struct { int rank, at[NETCONV_MAX_RANK]; } Shape;

typedef struct {
    netconv_type type;
    Shape shape;
    const unsigned char *bytes;
    size_t size;
    struct Block *block; /* on the device, once it is needed */
} Constant;

enum {
    GUARD_LENGTH, GUARD_INPUT, READ, GUARD_EQUAL, GUARD_NOT_EQUAL, GUARD_LESS, GUARD_LESS_EQUAL,
    ADD, SUBTRACT, MULTIPLY, FLOOR_DIVIDE, MODULO, MINIMUM, MAXIMUM, EQUAL, LESS, BIT_LENGTH, POWER_OF_TWO, SELECT,
    FLOAT_EQUAL, FLOAT_LESS, TO_INTEGER, TO_FLOAT, FLOAT_ADD, FLOAT_SUBTRACT, FLOAT_MULTIPLY, FLOAT_DIVIDE,
    FLOAT_REMAINDER, POWER, SQUARE_ROOT, FLOOR, ROUND, ROUND_TO_FLOAT32, ROUND_TO_FLOAT16, OPCODES
};
typedef struct { int opcode, a, b, c; } Instruction;

enum { KEY_SHAPE, KEY_ELEMENTS, KEY_CAPACITY, KEY_RANDOM };
typedef struct { int kind; Name input; } Key; /* what a size program asks about an input */

enum { BUFFER_TEMPORARY, BUFFER_CONSTANT, BUFFER_SIZES, BUFFER_EXTERNAL, BUFFER_FLAGS, BUFFER_ADDRESSES, BUFFER_KINDS };
typedef struct {
    int kind;
    netconv_type type;
    SizeRef size;
    int first_use, last_use, constant;
    Ints elements;
    int is_used;
    /* Where it lies at present. */
    struct Block *block;
    size_t offset, reserved;
    int arena;
} Buffer;

typedef struct { Name name, type, status, reason; Ints sources; double *times; } Layer;
typedef struct { int layer; Name kernel, failure, remedy; } Task;

typedef struct {
    SizeRef value;
    int buffer; /* or NONE, for a plain integer */
    int64_t set_value, set_block; /* what the kernel has at present */
} Argument;

typedef struct {
    Name source, function;
    LIST(Argument) arguments;
    Ints extents, local_size;
    SizeRef output_size;
    int task;
    void *kernel;
} Launch;
typedef struct { int count; Launch *at; int are_ready; } Launches;

typedef struct { int buffer; SizeRef elements; } Advance;
typedef struct { int start, stop; SizeRef iterations; LIST(Advance) advances; } LaunchLoop;
typedef struct { Name name; int buffer; Shape capacity; int is_appended_to; } SegmentInput;

enum { TO_HOST, TO_DEVICE, TO_NOWHERE, DESTINATIONS };
typedef struct {
    Name name;
    int destination;
    netconv_type type;
    Shape shape; /* of SizeRefs */
    int buffer;
    SizeRef offset;
    int has_own_buffer;
    Name aliases;
    Shape order;
} SegmentOutput;

typedef struct {
    LIST(Instruction) instructions;
    LIST(Key) keys;
    int register_count, literal_count;
    Number *sizes; /* the size program's constants lie before the literals */
    LIST(Buffer) buffers;
    LIST(Layer) layers;
    LIST(Task) tasks;
    Launches launches;
    LIST(LaunchLoop) loops;
    LIST(SegmentInput) inputs;
    LIST(SegmentOutput) outputs;
    int has_fallback;
    Launches merged; /* they do the work of all the others, with their loops */
    int most_cores;  /* unless it is 0: a device with more cores is faster without them */
    int may_be_brief;
    SizeRef is_brief;
    /* Made when it first runs. */
    int is_laid_out, are_tables_written, are_flags_clear;
    struct Block *tables, *flags; /* the buffers that hold sizes; one integer for each launch */
    unsigned char *written_tables;
} Specialization;

typedef struct { Ints inputs; LIST(Specialization) specializations; Name gap; } Segment;

typedef struct Steps Steps;
typedef struct { Name name; Ints values; } Attribute;
enum { RUN_SEGMENT, RUN_IDENTITY, RUN_IF, RUN_LOOP, RUN_SCAN };
typedef struct {
    int kind, segment;
    Name name, op;
    Ints inputs, outputs;
    LIST(Attribute) attributes;
    Steps *body, *other_body; /* the second is the else branch */
} Step;

typedef struct { netconv_type type; Shape shape; } TensorType;
struct Steps { /* a `Block` in Python */
    LIST(Step) steps;
    Ints outputs, parameters, parameter_ranks;
    LIST(TensorType) output_types;
};

typedef struct { Name name; int low, high, step, constant; Ints terms; } Dimension;
typedef struct {
    Name name;
    netconv_type type;
    Shape axes, first_axes; /* a negative axis n is the dimension ~n */
    int has_first_axes;
    /* For a state: */
    int is_state, next_output; /* the position among the outputs, or NONE if it never changes */
    LIST(Shape) unchanged_shapes;
} Input;
typedef struct { Name name; netconv_type type; Shape dims; int has_rank, is_state; } Output;
typedef struct { Name name; int constant; } NamedConstant;

typedef struct {
    const Specialization *specialization;
    int launch, buffer, offset;
    Ints shape, strides;
    double tolerance, sums[FINGERPRINT_SUMS];
} Fingerprint;
typedef struct { Shape shape; int pattern; void *data; } SampleInput;
typedef struct { LIST(SampleInput) inputs; LIST(Fingerprint) fingerprints; int is_safe, warms_up; } Sample;

typedef struct {
    LIST(Text) texts;
    LIST(Constant) constants;
    Name device_name, device_kind, identity, library;
    int needs_identity;
    LIST(Dimension) dimensions;
    LIST(Input) inputs;
    LIST(Output) outputs;
    Steps main;
    LIST(Segment) segments;
    LIST(NamedConstant) named_constants, binaries;
    int allows_zero_copy;
    LIST(Sample) samples;
    int is_validated;
} Plan;

#endif
