/* A stand-in for NVIDIA's kernel module, for the machine that `make test-boot` boots. The kernel
 * and udev see a module of that name come, with its majors and its files in procfs. Like the real
 * one it makes no device nodes.
 *
 * machine.rs writes host.h from the simulated host.
 */
#include <linux/fs.h>
#include <linux/module.h>
#include <linux/proc_fs.h>
#include <linux/seq_file.h>

#include "host.h"

/* What a node with no driver behind it answers, and so what the probe takes for "allowed". */
static int answer(struct inode *inode, struct file *file)
{
    return -ENXIO;
}

static const struct file_operations operations = {.owner = THIS_MODULE, .open = answer};

static int show(struct seq_file *out, void *unused)
{
    seq_puts(out, out->private);
    return 0;
}

static int __init start(void)
{
    for (size_t i = 0; i < ARRAY_SIZE(directories); i++)
        if (!proc_mkdir(directories[i], NULL))
            return -ENOMEM;
    for (size_t i = 0; i < ARRAY_SIZE(files); i++)
        if (!proc_create_single_data(files[i][0], 0444, NULL, show, files[i][1]))
            return -ENOMEM;
    return register_chrdev(NVIDIA_MAJOR, "nvidia", &operations) ?: register_chrdev(UVM_MAJOR, "nvidia-uvm", &operations);
}

module_init(start);
MODULE_DESCRIPTION("A stand-in for NVIDIA's module");
MODULE_LICENSE("Apache-2.0");
