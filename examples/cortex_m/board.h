/* What the program needs of its board. */
void print(const char *text);
void print_number(int number);
int save(const char *name, const void *bytes, int size); /* returns zero on success */
int stack_used(void);
_Noreturn void stop(int status);
