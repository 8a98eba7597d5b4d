from deviceplugin.cli import main

main()
