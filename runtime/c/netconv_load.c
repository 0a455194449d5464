/* Reads a plan's bytes, and checks every count, offset and index in them. docs/plan-format.md describes the format.
 *
 * Each function reads one record, field by field. A field that only Python needs is read and dropped. */
#include "netconv_internal.h"

#define MAGIC "netconv plan"
#define VERSION 1
#define DIGESTED_FROM 24
#define HEADER_BYTES 48
#define MOST_NESTING 40

typedef struct {
    Session *session;
    Plan *plan;
    const unsigned char *at, *end;  /* the words that are left */
    Specialization *specialization; /* the one that is being read */
    int nesting, segments_needed;
} Reader;

/* Reads a list's length, and then runs the statement that follows for each of its new items. */
#define READ_EACH(reader, Type, item, list)                    \
    (list).at = new_list(reader, &(list).count, sizeof(Type)); \
    EACH(Type, item, list)
#define FOR_EACH_UNUSED(reader) for (int left = length(reader); left > 0; left--)

static void require(Reader *r, int condition) {
    if (!condition) nc_damaged(r->session);
}

static int word(Reader *r) {
    int32_t value;
    require(r, r->end - r->at >= 4);
    memcpy(&value, r->at, 4);
    r->at += 4;
    return value;
}

static int within(Reader *r, int low, int end) {
    int value = word(r);
    require(r, low <= value && value < end);
    return value;
}

static void wide(Reader *r, void *eight_bytes) {
    int32_t words[2];
    words[0] = word(r);
    words[1] = word(r);
    memcpy(eight_bytes, words, 8);
}

/* Every item takes a word, so a small file cannot ask for much memory. */
static int length(Reader *r) { return within(r, 0, (int)((r->end - r->at) / 4)); }
static int flag(Reader *r) { return within(r, 0, 2); }
static int optional(Reader *r, int end) { return flag(r) ? NONE : within(r, 0, end); }
static Name name(Reader *r) { return within(r, 0, r->plan->texts.count); }
static int constant(Reader *r) { return within(r, 0, r->plan->constants.count); }
static int buffer(Reader *r) { return within(r, 0, r->specialization->buffers.count); }
static int extent(Reader *r) { return within(r, 0, INT_MAX); }
static int axis(Reader *r) { return within(r, -r->plan->dimensions.count, INT_MAX); }

static SizeRef size_ref(Reader *r) {
    return within(r, -r->specialization->literal_count, r->specialization->register_count);
}

/* A fixed extent, or NONE for a name. */
static int extent_or_name(Reader *r) {
    if (!flag(r)) return extent(r);
    name(r);
    return NONE;
}

static void *new_list(Reader *r, int *count, size_t item_size) {
    int wanted = length(r);
    void *items = nc_allocate(r->session, (size_t)wanted, item_size);
    *count = wanted; /* only now, since closing a session goes through its lists */
    return items;
}

static Ints ints(Reader *r, int read(Reader *)) {
    Ints list;
    READ_EACH(r, int, item, list) *item = read(r);
    return list;
}

static Shape shape(Reader *r, int read(Reader *)) {
    Shape result = {within(r, 0, NETCONV_MAX_RANK + 1), {0}};
    for (int at = 0; at < result.rank; at++) result.at[at] = read(r);
    return result;
}

static int says(Reader *r, Name text, const char *wanted) { return !strcmp(r->plan->texts.at[text].chars, wanted); }

static netconv_type type(Reader *r) {
    Name text = name(r);
    for (int found = 0; found <= NETCONV_UINT64; found++)
        if (says(r, text, netconv_type_name((netconv_type)found))) return (netconv_type)found;
    nc_damaged(r->session);
}

static Number number(Reader *r) {
    union {
        int64_t whole;
        double real;
    } read;
    int is_float = flag(r);
    wide(r, &read);
    return is_float ? nc_real(read.real) : nc_whole(read.whole);
}

static void read_texts(Reader *r, const unsigned char *bytes, size_t size) {
    READ_EACH(r, Text, text, r->plan->texts) {
        text->chars = (const char *)bytes;
        text->length = extent(r);
        require(r, (size_t)text->length < size && !bytes[text->length]);
        bytes += text->length + 1;
        size -= (size_t)text->length + 1;
    }
}

static void read_constants(Reader *r, const unsigned char *contents, size_t size) {
    READ_EACH(r, Constant, each, r->plan->constants) {
        uint64_t start;
        each->type = type(r);
        each->shape = shape(r, extent);
        each->size = nc_bytes(r->session, each->type, &each->shape);
        wide(r, &start);
        require(r, start % ALIGNMENT == 0 && start <= size && each->size <= size - start);
        each->bytes = contents + start;
    }
}

static void read_signature(Reader *r) {
    Plan *plan = r->plan;
    READ_EACH(r, Dimension, dimension, plan->dimensions) {
        dimension->name = name(r);
        dimension->low = extent(r);
        dimension->high = word(r);
        dimension->step = word(r);
        dimension->terms = ints(r, extent);
        dimension->constant = extent(r);
        require(r, dimension->low <= dimension->high && dimension->step > 0);
        EACH(int, term, dimension->terms) require(r, *term < dimension - plan->dimensions.at);
    }
    READ_EACH(r, Input, input, plan->inputs) {
        input->name = name(r);
        input->type = type(r);
        input->axes = shape(r, axis);
        if ((input->has_first_axes = !flag(r))) input->first_axes = shape(r, axis);
    }
    READ_EACH(r, Output, output, plan->outputs) {
        output->name = name(r);
        output->type = type(r);
        if ((output->has_rank = !flag(r))) output->dims = shape(r, extent_or_name);
    }
}

/* A key is an input's name, alone or with a suffix that starts with a zero byte. */
static Key key(Reader *r, const Segment *segment) {
    static const struct {
        char text[21];
        int length, kind;
    } SUFFIXES[] =
        {
            {"", 0, KEY_SHAPE},
            {"\0elements", 9, KEY_ELEMENTS},
            {"\0capacity", 9, KEY_CAPACITY},
        },
      RANDOM = {"\0random key\0elements", 20, KEY_RANDOM};
    Text text = r->plan->texts.at[name(r)];
    if (text.length == RANDOM.length && !memcmp(text.chars, RANDOM.text, (size_t)text.length))
        return (Key){KEY_RANDOM, NONE};
    EACH(Name, input, segment->inputs) {
        Text own = r->plan->texts.at[*input];
        for (int form = 0; form < 3; form++)
            if (text.length - own.length == SUFFIXES[form].length && !memcmp(text.chars, own.chars, (size_t)own.length)
                && !memcmp(text.chars + own.length, SUFFIXES[form].text, (size_t)SUFFIXES[form].length))
                return (Key){SUFFIXES[form].kind, *input};
    }
    nc_damaged(r->session);
}

/* Checks an operand, and makes it an index into `sizes`. */
static void resolve(Reader *r, int *operand, int constant_count) {
    require(r, -constant_count <= *operand && *operand < r->specialization->register_count);
    if (*operand < 0) *operand -= r->specialization->literal_count;
}

static void read_sizes(Reader *r, const Segment *segment) {
    Specialization *s = r->specialization;
    LIST(Number) constants, literals;
    READ_EACH(r, Instruction, each, s->instructions) {
        each->opcode = within(r, 0, OPCODES);
        each->a = word(r);
        each->b = word(r);
        each->c = word(r);
    }
    READ_EACH(r, Number, each, constants) *each = number(r);
    READ_EACH(r, Key, each, s->keys) *each = key(r, segment);
    READ_EACH(r, Number, each, literals) *each = number(r);
    s->literal_count = literals.count;
    int fixed = constants.count + literals.count;
    s->sizes = NEW(r->session, Number, fixed + s->instructions.count + 1) + fixed;
    for (int at = 0; at < fixed; at++)
        s->sizes[~at] = at < literals.count ? literals.at[at] : constants.at[at - literals.count];
    EACH(Instruction, each, s->instructions) {
        int opcode = each->opcode;
        if (opcode <= READ) {
            require(r, 0 <= each->a && each->a < s->keys.count && 0 <= each->b);
        } else {
            resolve(r, &each->a, constants.count);
            if (each->b) resolve(r, &each->b, constants.count); /* an unused operand is 0, and `sizes` has that */
        }
        if (each->c) resolve(r, &each->c, constants.count);
        if (opcode == READ || opcode >= ADD) s->register_count++;
    }
}

static void read_launches(Reader *r, Launches *launches) {
    Specialization *s = r->specialization;
    READ_EACH(r, Launch, launch, *launches) {
        launch->source = name(r);
        launch->function = name(r);
        READ_EACH(r, Argument, argument, launch->arguments) {
            argument->value = size_ref(r);
            argument->buffer = optional(r, s->buffers.count);
            argument->set_value = INT64_MIN;
            if (argument->buffer != NONE) s->buffers.at[argument->buffer].is_used = 1;
        }
        launch->extents = ints(r, size_ref);
        launch->local_size = ints(r, extent);
        require(r, launch->extents.count == launch->local_size.count && launch->extents.count <= 3);
        EACH(int, items, launch->local_size) require(r, *items > 0);
        launch->output_size = size_ref(r);
        launch->task = within(r, 0, s->tasks.count);
    }
}

static void read_loops(Reader *r) {
    Specialization *s = r->specialization;
    int earliest = 0;
    READ_EACH(r, LaunchLoop, loop, s->loops) {
        loop->start = within(r, earliest, s->launches.count + 1);
        loop->stop = earliest = within(r, loop->start, s->launches.count + 1);
        loop->iterations = size_ref(r);
        READ_EACH(r, Advance, advance, loop->advances) {
            advance->buffer = buffer(r);
            advance->elements = size_ref(r);
        }
    }
}

static void read_segment_ports(Reader *r) {
    Specialization *s = r->specialization;
    READ_EACH(r, SegmentInput, input, s->inputs) {
        input->name = name(r);
        input->buffer = buffer(r);
        input->capacity = shape(r, size_ref);
        input->is_appended_to = flag(r);
        require(r, s->buffers.at[input->buffer].kind == BUFFER_EXTERNAL);
    }
    READ_EACH(r, SegmentOutput, output, s->outputs) {
        output->name = name(r);
        output->destination = within(r, 0, DESTINATIONS);
        output->type = type(r);
        output->shape = shape(r, size_ref);
        output->buffer = optional(r, s->buffers.count);
        output->offset = size_ref(r);
        output->has_own_buffer = flag(r);
        output->aliases = optional(r, r->plan->texts.count);
        output->order = shape(r, extent);
        FOR_EACH_UNUSED(r)
            if (!flag(r)) { /* the labels */
                name(r);
                flag(r);
            }
        require(r, !output->has_own_buffer
                       || (output->buffer != NONE && s->buffers.at[output->buffer].kind == BUFFER_EXTERNAL));
        if (output->destination == TO_HOST && output->buffer != NONE) s->buffers.at[output->buffer].is_used = 1;
    }
}

static void read_dispatch(Reader *r) {
    Specialization *s = r->specialization;
    read_launches(r, &s->merged);
    s->most_cores = extent(r);
    if ((s->may_be_brief = !flag(r))) s->is_brief = size_ref(r);
    name(r); /* the reason */
}

static void read_specialization(Reader *r, const Segment *segment, Specialization *s) {
    r->specialization = s;
    read_sizes(r, segment);
    READ_EACH(r, Buffer, each, s->buffers) {
        each->kind = within(r, 0, BUFFER_KINDS);
        each->type = type(r);
        each->size = size_ref(r);
        each->first_use = extent(r);
        each->last_use = extent(r);
        each->constant = optional(r, r->plan->constants.count);
        each->elements = ints(r, size_ref);
        require(r, (each->kind == BUFFER_CONSTANT) == (each->constant != NONE));
        require(r, each->kind != BUFFER_ADDRESSES || each->type == NETCONV_UINT64);
    }
    READ_EACH(r, Layer, layer, s->layers) {
        layer->name = name(r);
        layer->type = name(r);
        layer->status = name(r);
        layer->reason = name(r);
        layer->sources = ints(r, name);
    }
    READ_EACH(r, Task, task, s->tasks) {
        task->layer = within(r, 0, s->layers.count);
        task->kernel = name(r);
        for (int field = 0; field < 6; field++) word(r); /* what `netconv inspect --plan` shows */
        task->failure = name(r);
        task->remedy = name(r);
    }
    read_launches(r, &s->launches);
    read_loops(r);
    read_segment_ports(r);
    s->has_fallback = flag(r);
    read_dispatch(r);
}

static void read_steps(Reader *r, Steps *steps);

static void read_control(Reader *r, Step *step) {
    static const char OPERATORS[][9] = {"", "Identity", "If", "Loop", "Scan"};
    step->name = name(r);
    step->op = name(r);
    for (step->kind = RUN_SCAN; !says(r, step->op, OPERATORS[step->kind]); step->kind--)
        require(r, step->kind > RUN_IDENTITY);
    step->inputs = ints(r, name);
    step->outputs = ints(r, name);
    READ_EACH(r, Attribute, attribute, step->attributes) {
        attribute->name = name(r);
        attribute->values = ints(r, word);
    }
    FOR_EACH_UNUSED(r) {
        Steps **body = says(r, name(r), "else_branch") ? &step->other_body : &step->body;
        read_steps(r, *body = NEW(r->session, Steps, 1));
    }
    require(r, step->kind == RUN_IDENTITY || (step->body && (step->kind != RUN_IF || step->other_body)));
}

static void read_steps(Reader *r, Steps *steps) {
    require(r, ++r->nesting <= MOST_NESTING);
    READ_EACH(r, Step, step, steps->steps) {
        if (flag(r))
            read_control(r, step);
        else if ((step->segment = extent(r)) >= r->segments_needed)
            r->segments_needed = step->segment + 1;
    }
    steps->outputs = ints(r, name);
    steps->parameters = ints(r, name);
    steps->parameter_ranks = ints(r, extent);
    EACH(int, rank, steps->parameter_ranks) require(r, *rank <= NETCONV_MAX_RANK);
    READ_EACH(r, TensorType, each, steps->output_types) {
        each->type = type(r);
        each->shape = shape(r, extent);
    }
    r->nesting--;
}

static void read_state(Reader *r) {
    Name input_name = name(r), output_name = name(r);
    Input *state = NULL;
    EACH(Input, input, r->plan->inputs)
        if (input->name == input_name) state = input;
    if (!state) nc_damaged(r->session);
    state->is_state = 1;
    state->next_output = NONE;
    EACH(Output, output, r->plan->outputs)
        if (output->name == output_name) {
            output->is_state = 1;
            state->next_output = (int)(output - r->plan->outputs.at);
        }
    if (!flag(r)) shape(r, extent_or_name); /* as the model declares it. The signature has that too. */
    READ_EACH(r, Shape, each, state->unchanged_shapes) *each = shape(r, extent);
}

static void read_plan(Reader *r) {
    Plan *plan = r->plan;
    FOR_EACH_UNUSED(r) name(r); /* the signature has the inputs and the outputs too */
    FOR_EACH_UNUSED(r) name(r);
    read_steps(r, &plan->main);
    READ_EACH(r, Segment, segment, plan->segments) {
        segment->inputs = ints(r, name);
        READ_EACH(r, Specialization, each, segment->specializations) read_specialization(r, segment, each);
        segment->gap = name(r);
    }
    require(r, r->segments_needed <= plan->segments.count && plan->main.outputs.count == plan->outputs.count);
    FOR_EACH_UNUSED(r) read_state(r);
    READ_EACH(r, NamedConstant, each, plan->named_constants) {
        each->name = name(r);
        each->constant = constant(r);
    }
    plan->allows_zero_copy = flag(r);
}

static void read_sample(Reader *r, Sample *sample) {
    Plan *plan = r->plan;
    READ_EACH(r, SampleInput, input, sample->inputs) {
        input->shape = shape(r, extent);
        input->pattern = constant(r);
    }
    require(r, sample->inputs.count == plan->inputs.count);
    READ_EACH(r, Fingerprint, each, sample->fingerprints) {
        Segment *segment = &plan->segments.at[within(r, 0, plan->segments.count)];
        each->specialization = r->specialization =
            &segment->specializations.at[within(r, 0, segment->specializations.count)];
        each->launch = within(r, 0, r->specialization->launches.count);
        each->buffer = buffer(r);
        each->offset = extent(r);
        each->shape = ints(r, extent);
        each->strides = ints(r, word);
        wide(r, &each->tolerance);
        require(r, each->shape.count == each->strides.count && word(r) == FINGERPRINT_SUMS);
        for (int sum = 0; sum < FINGERPRINT_SUMS; sum++) wide(r, &each->sums[sum]);
    }
    sample->is_safe = flag(r);
    sample->warms_up = flag(r);
}

static void check_header(Session *session, const unsigned char *bytes, size_t size) {
    const char *label = session->label;
    const uint16_t one = 1;
    if (!*(const unsigned char *)&one)
        nc_fail(session, NETCONV_BAD_INPUT, "Plans run only on little-endian processors.");
    if (!bytes || !size || memcmp(bytes, MAGIC, size < 12 ? size : 12))
        nc_fail(session, NETCONV_BAD_INPUT, "%s: it is not a netconv plan. `netconv compile` makes one.", label);
    if (size < HEADER_BYTES) nc_fail(session, NETCONV_BAD_INPUT, "%s: the plan is cut short. Copy it again.", label);
    uint64_t version = nc_little_endian(bytes + 12, 4), file_bytes = nc_little_endian(bytes + 24, 8);
    if (version > VERSION)
        nc_fail(session, NETCONV_BAD_INPUT,
                "%s: the plan has format version %.0f, and this runner reads %d. Write a "
                "newer one with `netconv runner`.",
                label, (double)version, VERSION);
    if (size < file_bytes)
        nc_fail(session, NETCONV_BAD_INPUT, "%s: the plan is cut short: it has %.0f of its %.0f bytes. Copy it again.",
                label, (double)size, (double)file_bytes);
    if (!version || nc_digest(bytes + DIGESTED_FROM, size - DIGESTED_FROM, 0) != nc_little_endian(bytes + 16, 8))
        nc_fail(session, NETCONV_BAD_INPUT,
                "%s: the plan is damaged, since it does not match its digest. Copy or "
                "compile it again.",
                label);
}

void nc_load(Session *session, const unsigned char *bytes, size_t size) {
    check_header(session, bytes, size);
    Plan *plan = &session->plan;
    Reader reader = {session, plan, bytes + HEADER_BYTES, NULL, NULL, 0, 0}, *r = &reader;
    uint64_t word_bytes = nc_little_endian(bytes + 32, 8), text_bytes = nc_little_endian(bytes + 40, 8);
    require(r, word_bytes <= INT_MAX && text_bytes <= INT_MAX);
    uint64_t contents = ROUND_UP(HEADER_BYTES + word_bytes + text_bytes, PAGE);
    require(r, contents <= size);
    r->end = r->at + word_bytes;
    read_texts(r, r->end, (size_t)text_bytes);
    read_constants(r, bytes + contents, size - (size_t)contents);
    plan->device_name = name(r);
    plan->device_kind = name(r);
    plan->identity = name(r);
    plan->needs_identity = flag(r);
    plan->library = name(r);
    read_signature(r);
    read_plan(r);
    READ_EACH(r, NamedConstant, each, plan->binaries) {
        each->name = name(r);
        each->constant = constant(r);
    }
    READ_EACH(r, Sample, sample, plan->samples) read_sample(r, sample);
    plan->is_validated = flag(r);
    name(r); /* the origin */
    require(r, r->at == r->end);
}
