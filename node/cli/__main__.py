from node.cli.entry import hearth

hearth()
