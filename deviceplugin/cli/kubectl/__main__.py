from deviceplugin.cli.kubectl import main

main()
